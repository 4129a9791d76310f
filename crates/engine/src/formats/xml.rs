//! Reads XML into the tree that HTML has, so that one set of selectors serves both.

use html5ever::{Attribute, QualName};
use roxmltree::{NodeType, ParsingOptions};
use scraper::{
    Html, Node,
    node::{Comment, Element, Text},
};

/// The parser recurses without looking at the stack.
const DEEPEST: usize = 1000;

pub fn parse(text: &str) -> Result<Html, String> {
    if is_too_deep(text) {
        return Err(format!("its elements are nested more than {DEEPEST} deep"));
    }
    // XML allows nothing before its declaration, but a file or a template literal often has a blank line there.
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{FEFF}');
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let xml = roxmltree::Document::parse_with_options(text, options).map_err(|error| error.to_string())?;

    let mut html = Html::new_document();
    let mut waiting = vec![(xml.root(), html.tree.root().id())];
    while let Some((parent, copy)) = waiting.pop() {
        let Some(mut copy) = html.tree.get_mut(copy) else { continue };
        for child in parent.children() {
            let text = child.text().unwrap_or_default();
            let node = match child.node_type() {
                NodeType::Element => Node::Element(element(child)),
                NodeType::Text => Node::Text(Text { text: text.into() }),
                NodeType::Comment => Node::Comment(Comment { comment: text.into() }),
                NodeType::Root | NodeType::PI => continue,
            };
            waiting.push((child, copy.append(node).id()));
        }
    }
    Ok(html)
}

/// An attribute gets its prefix as part of its name, which is how scripts ask for it.
fn element(node: roxmltree::Node<'_, '_>) -> Element {
    let source = node.document().input_text();
    let attribute =
        |name: &str, value: &str| Attribute { name: QualName::new(None, "".into(), name.into()), value: value.into() };
    let is_inherited = |space: &&roxmltree::Namespace<'_>| {
        node.parent().is_some_and(|parent| parent.lookup_namespace_uri(space.name()) == Some(space.uri()))
    };
    let declared = node.namespaces().filter(|space| !is_inherited(space)).map(|space| {
        attribute(&space.name().map_or_else(|| "xmlns".into(), |prefix| format!("xmlns:{prefix}")), space.uri())
    });
    let attributes =
        node.attributes().map(|one| attribute(source.get(one.range_qname()).unwrap_or(one.name()), one.value()));

    let name = node.tag_name();
    let written =
        source.get(node.range().start + 1..).unwrap_or_default().split([' ', '\t', '\r', '\n', '/', '>']).next();
    let prefix = written.and_then(|written| written.split_once(':')).map(|(prefix, _)| prefix.into());
    let name = QualName::new(prefix, name.namespace().unwrap_or_default().into(), name.name().into());
    Element::new(name, declared.chain(attributes).collect())
}

/// It skips comments and CDATA, where tags need not be closed.
fn is_too_deep(mut text: &str) -> bool {
    let mut depth = 0_usize;
    while let Some((_, tag)) = text.split_once('<') {
        let end = if tag.starts_with("!--") {
            "-->"
        } else if tag.starts_with("![CDATA[") {
            "]]>"
        } else {
            ""
        };
        let markup = tag.split('<').next().unwrap_or_default();
        if tag.starts_with('/') {
            depth = depth.saturating_sub(1);
        } else if !tag.starts_with(['!', '?']) && !markup.contains("/>") {
            depth += 1;
        }
        if depth > DEEPEST {
            return true;
        }
        text = tag.split_once(end).map_or("", |(_, rest)| rest);
    }
    false
}
