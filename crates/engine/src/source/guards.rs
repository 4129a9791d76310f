//! Finds the calls to tools and the dynamic imports of a script, and tells which of them may be meant to fail.
//!
//! Such a site is *guarded*: it stands in a `try`, before a `.catch`, or in `Promise.allSettled` or the like. So is a
//! site in a function, or behind a variable, that is mentioned in such a place.

use std::collections::HashSet;

use oxc::{
    ast::ast::{
        Argument, ArrowFunctionExpression, AssignmentExpression, AwaitExpression, CallExpression, Expression,
        ForOfStatement, ForStatementLeft, Function, IdentifierReference, ImportExpression, MethodDefinition, Program,
        PropertyKey, StaticMemberExpression, TryStatement, VariableDeclarator,
    },
    ast_visit::{Visit, walk},
    semantic::ScopeFlags,
    span::GetSpan,
};

use super::missing_tools::called_tool;

/// How many functions or variables may stand between a guard and its site.
const MOST_STEPS: usize = 16;

#[derive(Clone, Copy)]
pub enum Target<'a> {
    Tool { name: &'a str, input: Option<&'a Argument<'a>> },
    Module(&'a str),
}

pub struct Site<'a> {
    pub target: Target<'a>,
    pub offset: usize,
    pub is_guarded: bool,
}

pub fn find_sites<'a>(program: &Program<'a>) -> Vec<Site<'a>> {
    let regions = vec![Region { parent: 0, kind: Kind::Function }];
    let mut finder = Finder { source: program.source_text, regions, ..Finder::default() };
    if ["tools", "import", "require"].iter().any(|word| program.source_text.contains(word)) {
        finder.visit_program(program);
    }
    let guarded = finder.guarded_regions();
    let sites = finder
        .sites
        .into_iter()
        .filter(|(target, ..)| !(finder.has_own_require && matches!(target, Target::Module(_))));
    sites.map(|(target, offset, region)| Site { target, offset, is_guarded: guarded[region] }).collect()
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Function,
    Try,
    /// A promise that is made here gets a handler.
    Handled,
    /// What is made here is known by this name.
    Named(&'a str),
    ArgumentOf(&'a str),
}

struct Region<'a> {
    parent: usize,
    kind: Kind<'a>,
}

#[derive(Default)]
struct Finder<'a> {
    source: &'a str,
    /// A region comes after its parent.
    regions: Vec<Region<'a>>,
    current: usize,
    sites: Vec<(Target<'a>, usize, usize)>,
    mentions: Vec<(&'a str, usize)>,
    /// The functions with a guard inside, such as a helper that retries its argument.
    catchers: HashSet<&'a str>,
    has_guards: bool,
    has_own_require: bool,
}

impl<'a> Finder<'a> {
    fn guarded_regions(&self) -> Vec<bool> {
        let (mut guarded, mut names) = (vec![false; self.regions.len()], HashSet::new());
        for _ in (0..MOST_STEPS).filter(|_| self.has_guards) {
            for (index, Region { parent, kind }) in self.regions.iter().enumerate() {
                guarded[index] = guarded[*parent]
                    || match kind {
                        Kind::Function => false,
                        Kind::Try | Kind::Handled => true,
                        Kind::Named(name) => names.contains(name),
                        Kind::ArgumentOf(name) => self.catchers.contains(name),
                    };
            }
            let before = names.len();
            // A guard around `main()` is for whatever goes wrong, and means no call in it to fail.
            let mentioned = self.mentions.iter().filter(|(name, region)| guarded[*region] && *name != "main");
            names.extend(mentioned.map(|(name, _)| *name));
            if names.len() == before {
                break;
            }
        }
        guarded
    }

    fn within(&mut self, kind: Option<Kind<'a>>, visit: impl FnOnce(&mut Self)) {
        let outer = self.current;
        if let Some(kind) = kind {
            if matches!(kind, Kind::Try | Kind::Handled) {
                self.note_guard();
            }
            self.current = self.regions.len();
            self.regions.push(Region { parent: outer, kind });
        }
        visit(self);
        self.current = outer;
    }

    fn note_guard(&mut self) {
        self.has_guards = true;
        let mut at = self.current;
        while at > 0 {
            if let Kind::Named(name) = self.regions[at].kind {
                self.catchers.insert(name);
            }
            at = self.regions[at].parent;
        }
    }

    /// What becomes of the items in `[…].map(callback)`.
    fn items_given_to(&self, callback: &Expression<'a>) -> Option<Kind<'a>> {
        if let Some(function) = callback.get_identifier_reference() {
            return Some(Kind::ArgumentOf(function.name.as_str()));
        }
        callback.span().source_text(self.source).contains("catch").then_some(Kind::Handled)
    }

    fn note_site(&mut self, target: Target<'a>, offset: u32) {
        self.sites.push((target, offset as usize, self.current));
    }
}

fn literal_name<'a>(expression: &Expression<'a>) -> Option<&'a str> {
    match expression {
        Expression::StringLiteral(name) => Some(name.value.as_str()),
        Expression::TemplateLiteral(name) => name.single_quasi().map(|name| name.as_str()),
        _ => None,
    }
}

/// The variable that a chain such as `cache.items[id]` starts with.
fn root_name<'a>(mut expression: &Expression<'a>) -> Option<&'a str> {
    while let Some(member) = expression.as_member_expression() {
        expression = member.object();
    }
    Some(expression.get_identifier_reference()?.name.as_str())
}

impl<'a> Visit<'a> for Finder<'a> {
    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        let call = self.alloc(call);
        let first = call.arguments.first();
        let tool = called_tool(call);
        if let Some(name) = tool {
            self.note_site(Target::Tool { name, input: first }, call.span.start);
        } else if call.callee.is_specific_id("require")
            && let Some(name) = first.and_then(Argument::as_expression).and_then(literal_name)
        {
            self.note_site(Target::Module(name), call.span.start);
        }

        let member = call.callee.as_member_expression();
        let method = member.and_then(|member| member.static_property_name());
        let function = call.callee.get_identifier_reference().map(|callee| callee.name.as_str());
        let handles = tool.is_none() && (method == Some("catch") || method == Some("then") && call.arguments.len() > 1);
        let of_callee = match first.and_then(Argument::as_expression) {
            _ if handles => Some(Kind::Handled),
            Some(callback) if matches!(method, Some("map" | "flatMap" | "forEach")) => self.items_given_to(callback),
            _ => None,
        };
        self.within(of_callee, |finder| finder.visit_expression(&call.callee));
        let of_arguments = match method.or(function) {
            _ if tool.is_some() => None,
            Some("allSettled" | "any" | "as_settled" | "stream_settled") => Some(Kind::Handled),
            Some("push" | "unshift" | "add" | "set") => {
                member.and_then(|member| root_name(member.object())).map(Kind::Named)
            }
            name => name.map(Kind::ArgumentOf),
        };
        self.within(of_arguments, |finder| finder.visit_arguments(&call.arguments));
    }

    fn visit_import_expression(&mut self, import: &ImportExpression<'a>) {
        if let Some(name) = literal_name(&import.source) {
            self.note_site(Target::Module(name), import.span.start);
        }
        walk::walk_import_expression(self, import);
    }

    fn visit_try_statement(&mut self, attempt: &TryStatement<'a>) {
        self.within(attempt.handler.as_ref().map(|_| Kind::Try), |finder| finder.visit_block_statement(&attempt.block));
        if let Some(handler) = &attempt.handler {
            self.visit_catch_clause(handler);
        }
        if let Some(finalizer) = &attempt.finalizer {
            self.visit_block_statement(finalizer);
        }
    }

    /// A rejection is thrown here, so it never reaches the variable or the call that gets the value.
    fn visit_await_expression(&mut self, awaited: &AwaitExpression<'a>) {
        let outer = self.current;
        while !matches!(self.regions[self.current].kind, Kind::Function | Kind::Try) {
            self.current = self.regions[self.current].parent;
        }
        self.visit_expression(&awaited.argument);
        self.current = outer;
    }

    fn visit_function(&mut self, function: &Function<'a>, flags: ScopeFlags) {
        let name = function.id.as_ref().map(|id| id.name.as_str());
        self.has_own_require |= name == Some("require");
        self.within(name.map(Kind::Named), |finder| {
            finder.within(Some(Kind::Function), |finder| walk::walk_function(finder, function, flags));
        });
    }

    fn visit_arrow_function_expression(&mut self, function: &ArrowFunctionExpression<'a>) {
        self.within(Some(Kind::Function), |finder| walk::walk_arrow_function_expression(finder, function));
    }

    fn visit_variable_declarator(&mut self, variable: &VariableDeclarator<'a>) {
        let name = variable.id.get_binding_identifier().map(|id| id.name.as_str());
        self.has_own_require |= name == Some("require");
        self.within(name.map(Kind::Named), |finder| walk::walk_variable_declarator(finder, variable));
    }

    fn visit_for_of_statement(&mut self, each: &ForOfStatement<'a>) {
        let outer = self.current;
        if let ForStatementLeft::VariableDeclaration(declared) = &each.left {
            for name in declared.declarations.iter().flat_map(|variable| variable.id.get_binding_identifiers()) {
                self.regions.push(Region { parent: self.current, kind: Kind::Named(name.name.as_str()) });
                self.current = self.regions.len() - 1;
            }
        }
        self.visit_expression(&each.right);
        self.current = outer;
        self.visit_statement(&each.body);
    }

    fn visit_assignment_expression(&mut self, assignment: &AssignmentExpression<'a>) {
        let name = match assignment.left.as_member_expression() {
            Some(member) => root_name(member.object()),
            None => assignment.left.get_identifier_name(),
        };
        self.visit_assignment_target(&assignment.left);
        self.within(name.map(Kind::Named), |finder| finder.visit_expression(&assignment.right));
    }

    fn visit_method_definition(&mut self, method: &MethodDefinition<'a>) {
        let name = if let PropertyKey::StaticIdentifier(key) = &method.key { Some(key.name.as_str()) } else { None };
        self.within(name.map(Kind::Named), |finder| walk::walk_method_definition(finder, method));
    }

    fn visit_identifier_reference(&mut self, reference: &IdentifierReference<'a>) {
        self.mentions.push((reference.name.as_str(), self.current));
    }

    fn visit_static_member_expression(&mut self, member: &StaticMemberExpression<'a>) {
        if !member.object.is_specific_id("tools") {
            self.mentions.push((member.property.name.as_str(), self.current));
        }
        self.visit_expression(&member.object);
    }
}
