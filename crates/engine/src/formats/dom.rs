//! The documents of `DOMParser`. They stay here, and a script knows each node by its number.

use ego_tree::NodeRef;
use rquickjs::{Ctx, Error, Object, Result, convert::List};
use scraper::{ElementRef, Html, Node, Selector};

use super::{syntax_error, xml};
use crate::{
    cell::{self, Document},
    define::define,
    values::lossy,
};

/// The numbers of a document and of one of its nodes.
type Address = List<(u32, usize)>;

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "parseDocument", parse)?;
    define(host, "dropDocument", |number: u32| cell::with(|cell| _ = cell.documents.remove(&number)))?;
    define(host, "describeNode", describe)?;
    define(host, "relatives", relatives)?;
    define(host, "select", select)?;
    define(host, "nodeText", text)?;
    define(host, "nodeHtml", markup)?;
    define(host, "removeNode", remove)
}

fn parse<'js>(ctx: Ctx<'js>, number: u32, text: rquickjs::String<'js>, is_xml: bool) -> Result<()> {
    let text = lossy(&text)?;
    let html = match is_xml {
        true => xml::parse(&text)
            .map_err(|problem| syntax_error(&ctx, format!("DOMParser: the XML is not valid: {problem}")))?,
        false => Html::parse_document(&text),
    };
    let ids = html.tree.nodes().map(|node| node.id()).collect();
    cell::with(|cell| cell.documents.insert(number, Document { html, ids }));
    Ok(())
}

fn with_node<T>(List((document, node)): Address, read: impl FnOnce(&Document, NodeRef<'_, Node>) -> T) -> Result<T> {
    cell::with(|cell| {
        let document = cell.documents.get(&document)?;
        Some(read(document, document.html.tree.get(*document.ids.get(node)?)?))
    })
    .ok_or(Error::Unknown)
}

impl Document {
    fn numbers<'d>(&self, nodes: impl IntoIterator<Item = NodeRef<'d, Node>>) -> Vec<usize> {
        nodes.into_iter().filter_map(|node| self.ids.binary_search(&node.id()).ok()).collect()
    }
}

/// The DOM's `nodeType`, and an element's prefix, local name, namespace and attributes.
type Description = List<(u8, Option<String>, String, String, Vec<List<(String, String)>>)>;

fn describe(address: Address) -> Result<Description> {
    with_node(address, |_, node| {
        let unnamed = |kind| List((kind, None, String::new(), String::new(), Vec::new()));
        match node.value() {
            Node::Element(element) => {
                let attributes = element.attrs.iter().map(|(name, value)| {
                    let prefix =
                        name.prefix.iter().filter(|prefix| !prefix.is_empty()).map(|prefix| format!("{prefix}:"));
                    List((prefix.collect::<String>() + &name.local, value.to_string()))
                });
                let name = &element.name;
                List((
                    1,
                    name.prefix.as_deref().map(Into::into),
                    name.local.to_string(),
                    name.ns.to_string(),
                    attributes.collect(),
                ))
            }
            Node::Text(_) => unnamed(3),
            Node::ProcessingInstruction(_) => unnamed(7),
            Node::Comment(_) => unnamed(8),
            Node::Document => unnamed(9),
            Node::Doctype(_) => unnamed(10),
            Node::Fragment => unnamed(11),
        }
    })
}

fn relatives(address: Address, relation: String) -> Result<Vec<usize>> {
    with_node(address, |document, node| match &*relation {
        "parent" => document.numbers(node.parent()),
        "next" => document.numbers(node.next_sibling()),
        "previous" => document.numbers(node.prev_sibling()),
        _ => document.numbers(node.children()),
    })
}

/// `among` is "all" or "first" of the descendants, "self", or "closest" of the node and its ancestors.
fn select(ctx: Ctx<'_>, address: Address, selector: String, among: String) -> Result<Vec<usize>> {
    let parsed = Selector::parse(&selector);
    let parsed =
        parsed.map_err(|_| syntax_error(&ctx, format!("'{selector}' is not a selector that DOMParser supports")))?;
    with_node(address, |document, node| {
        let scope = ElementRef::wrap(node);
        let matches = |node: &NodeRef<'_, Node>| {
            ElementRef::wrap(*node).is_some_and(|one| parsed.matches_with_scope(&one, scope))
        };
        match (&*among, scope) {
            ("self", _) => document.numbers(Some(node).filter(matches)),
            ("closest", _) => document.numbers([node].into_iter().chain(node.ancestors()).find(matches)),
            (_, scope) => {
                // These searches remember positions among siblings, which keeps `:nth-child` linear.
                let top = scope.or_else(|| node.children().find_map(ElementRef::wrap));
                let root = top.filter(|top| scope.is_none() && matches(top));
                let found = root.into_iter().chain(top.into_iter().flat_map(|top| top.select(&parsed)));
                document.numbers(found.map(|element| *element).take(if among == "first" { 1 } else { usize::MAX }))
            }
        }
    })
}

fn text(address: Address) -> Result<String> {
    with_node(address, |_, node| match node.value() {
        Node::Comment(comment) => comment.to_string(),
        _ => node.descendants().filter_map(|inner| inner.value().as_text()).map(|text| &**text).collect(),
    })
}

fn markup(address: Address, is_inner: bool) -> Result<String> {
    with_node(address, |_, node| {
        ElementRef::wrap(node)
            .map(|element| if is_inner { element.inner_html() } else { element.html() })
            .unwrap_or_default()
    })
}

fn remove(List((document, node)): Address) {
    cell::with(|cell| {
        if let Some(Document { html, ids }) = cell.documents.get_mut(&document)
            && let Some(mut node) = ids.get(node).and_then(|id| html.tree.get_mut(*id))
        {
            node.detach();
        }
    });
}
