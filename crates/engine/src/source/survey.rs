//! What cellhost's own rules must know of a whole program before they mark the program's statements.

use std::collections::HashSet;

use oxc::{
    ast::ast::{
        Argument, CallExpression, Declaration, ExportDefaultDeclaration, ExportDefaultDeclarationKind, ExportSpecifier,
        Expression, FormalParameters, IdentifierReference, Program, Statement, StaticMemberExpression, UnaryExpression,
    },
    ast_visit::{Visit, walk},
    span::{GetSpan, Span},
};

/// These methods of an array take a promise for `true`.
const TESTING_METHODS: [&str; 7] = ["filter", "find", "findIndex", "findLast", "some", "every", "sort"];

/// Through these members of a function a script can run it, or have a tool run its text.
const CALLING_MEMBERS: [&str; 4] = ["call", "apply", "bind", "toString"];

#[derive(Default)]
pub struct Survey<'a> {
    /// The variables that are listed in a `Promise.race` or a `Promise.any`.
    pub raced: HashSet<&'a str>,
    /// Each async function that is passed to one of the [`TESTING_METHODS`].
    pub async_tests: Vec<(&'a str, Span)>,
    /// Each async function that is passed to `forEach`.
    pub async_loops: Vec<Span>,
    /// Each argument of a `Promise.all` that has functions where promises belong.
    pub lists_of_functions: Vec<Span>,
    /// The function that holds the script's work, if nothing calls it: `main`, or the one that nothing else uses.
    pub uncalled: Option<&'a str>,
    pub exports_nameless_function: bool,
    /// The first function that nothing mentions.
    pub first_unused: Option<&'a str>,
    /// The functions that have a parameter without a default.
    with_parameters: HashSet<&'a str>,
    /// The names that the program mentions, except where a function mentions its own.
    mentioned: HashSet<&'a str>,
    /// Those of them that stand where their value may be called, now or later.
    callable: HashSet<&'a str>,
    /// The places where a name is only looked at, as in `job.name` or `typeof job`.
    looked_at: HashSet<Span>,
    within: Option<&'a str>,
    called: HashSet<&'a str>,
    functions: HashSet<&'a str>,
    default_export: Option<&'a str>,
}

impl<'a> Survey<'a> {
    pub fn of(program: &Program<'a>) -> Self {
        let (mut survey, mut uses_tools_at_once) = (Self::default(), false);
        let uses_tools =
            |statement: &Statement<'_>| statement.span().source_text(program.source_text).contains("tools");
        for statement in &program.body {
            survey.within = declared_function(statement);
            uses_tools_at_once |= survey.within.is_none() && uses_tools(statement);
            survey.functions.extend(survey.within);
            if declaration_of_function(statement).is_some_and(|(_, parameters)| needs_argument(parameters)) {
                survey.with_parameters.extend(survey.within);
            }
            survey.visit_statement(statement);
        }
        let functions = program.body.iter().filter_map(|statement| Some((declared_function(statement)?, statement)));
        let unused: Vec<_> = functions.filter(|(name, _)| !survey.mentioned.contains(name)).collect();
        survey.first_unused = unused.first().map(|(name, _)| *name);
        survey.uncalled = match unused[..] {
            _ if unused.iter().any(|(name, _)| *name == "main") => Some("main"),
            [(only, function)] if !uses_tools_at_once && (only_declares(program) || uses_tools(function)) => Some(only),
            _ => None,
        };
        survey
    }

    /// The name of the default export, if that is a function which the program declares.
    pub fn default_function(&self) -> Option<&'a str> {
        self.default_export.filter(|name| self.functions.contains(name))
    }

    pub fn main_function(&self) -> Option<&'a str> {
        self.functions.get("main").copied()
    }

    pub fn is_helper(&self, name: &str) -> bool {
        name != "main" && self.with_parameters.contains(name)
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.mentioned.contains(name)
    }

    pub fn may_call(&self, name: &str) -> bool {
        self.callable.contains(name)
    }

    pub fn calls(&self, name: &str) -> bool {
        self.called.contains(name)
    }
}

pub fn only_declares(program: &Program<'_>) -> bool {
    program.body.iter().all(|statement| {
        statement.is_declaration()
            || matches!(
                statement,
                Statement::ExportDeclaration(_) | Statement::ExportNamedDeclaration(_) | Statement::EmptyStatement(_)
            )
    })
}

/// Whether a list is written as `[() => …]`, or as `list.map(x => () => …)`.
fn holds_functions(list: &Expression<'_>) -> bool {
    let is_function = |value: &Expression<'_>| value.without_parentheses().is_function();
    match list {
        Expression::ArrayExpression(array) => {
            array.elements.iter().filter_map(|item| item.as_expression()).any(is_function)
        }
        Expression::CallExpression(call) => {
            let is_map =
                call.callee.as_member_expression().and_then(|member| member.static_property_name()) == Some("map");
            let Some(Argument::ArrowFunctionExpression(mapper)) = call.arguments.first() else { return false };
            is_map && mapper.get_expression().is_some_and(is_function)
        }
        _ => false,
    }
}

fn needs_argument(parameters: &FormalParameters<'_>) -> bool {
    parameters.items.iter().any(|parameter| parameter.initializer.is_none())
}

/// The name of the function that a statement declares.
fn declared_function<'a>(statement: &Statement<'a>) -> Option<&'a str> {
    declaration_of_function(statement).map(|(name, _)| name)
}

fn declaration_of_function<'a, 's>(statement: &'s Statement<'a>) -> Option<(&'a str, &'s FormalParameters<'a>)> {
    let declaration = match statement {
        Statement::ExportDeclaration(export) => &export.declaration,
        Statement::ExportDefaultDeclaration(export) => {
            let ExportDefaultDeclarationKind::FunctionDeclaration(function) = &export.declaration else { return None };
            return Some((function.id.as_ref()?.name.as_str(), &function.params));
        }
        other => other.as_declaration()?,
    };
    match declaration {
        Declaration::FunctionDeclaration(function) => Some((function.id.as_ref()?.name.as_str(), &function.params)),
        Declaration::VariableDeclaration(variables) => {
            let [variable] = &variables.declarations[..] else { return None };
            let parameters = match variable.init.as_ref()?.without_parentheses() {
                Expression::FunctionExpression(function) => &function.params,
                Expression::ArrowFunctionExpression(function) => &function.params,
                _ => return None,
            };
            Some((variable.id.get_binding_identifier()?.name.as_str(), parameters))
        }
        _ => None,
    }
}

impl<'a> Visit<'a> for Survey<'a> {
    fn visit_identifier_reference(&mut self, reference: &IdentifierReference<'a>) {
        let name = reference.name.as_str();
        if Some(name) != self.within {
            self.mentioned.insert(name);
            if !self.looked_at.remove(&reference.span) {
                self.callable.insert(name);
            }
        }
    }

    fn visit_static_member_expression(&mut self, member: &StaticMemberExpression<'a>) {
        if !CALLING_MEMBERS.contains(&member.property.name.as_str()) {
            self.looked_at.extend(member.object.get_identifier_reference().map(|reference| reference.span));
        }
        walk::walk_static_member_expression(self, member);
    }

    fn visit_unary_expression(&mut self, unary: &UnaryExpression<'a>) {
        self.looked_at.extend(unary.argument.get_identifier_reference().map(|reference| reference.span));
        walk::walk_unary_expression(self, unary);
    }

    /// Nothing imports a cell, so to export a function is not to use it.
    fn visit_export_specifier(&mut self, export: &ExportSpecifier<'a>) {
        if export.exported.name() == "default" {
            self.default_export = Some(export.local.name().as_str());
        }
    }

    fn visit_export_default_declaration(&mut self, export: &ExportDefaultDeclaration<'a>) {
        if let ExportDefaultDeclarationKind::Identifier(value) = &export.declaration {
            self.default_export = Some(value.name.as_str());
        } else {
            self.default_export = self.within;
            self.exports_nameless_function = self.within.is_none()
                && match &export.declaration {
                    ExportDefaultDeclarationKind::FunctionDeclaration(_) => true,
                    other => other.as_expression().is_some_and(Expression::is_function),
                };
            walk::walk_export_default_declaration(self, export);
        }
    }

    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        self.called.extend(call.callee.get_identifier_reference().map(|callee| callee.name.as_str()));
        let method = call.callee.as_member_expression().and_then(|member| member.static_property_name());
        let async_callback = match call.arguments.first() {
            Some(Argument::ArrowFunctionExpression(callback)) if callback.r#async => Some(callback.span),
            Some(Argument::FunctionExpression(callback)) if callback.r#async => Some(callback.span),
            _ => None,
        };
        self.async_tests.extend(TESTING_METHODS.into_iter().find(|known| Some(*known) == method).zip(async_callback));
        self.async_loops.extend(async_callback.filter(|_| method == Some("forEach")));
        if let Some(Argument::ArrayExpression(runners)) = call.arguments.first()
            && ["race", "any"].iter().any(|name| call.callee.is_specific_member_access("Promise", name))
        {
            let variables = runners
                .elements
                .iter()
                .filter_map(|runner| runner.as_expression().and_then(Expression::get_identifier_reference));
            self.raced.extend(variables.map(|variable| variable.name.as_str()));
        }
        if ["all", "allSettled"].iter().any(|name| call.callee.is_specific_member_access("Promise", name)) {
            let list = call.arguments.first().and_then(Argument::as_expression);
            self.lists_of_functions.extend(list.filter(|list| holds_functions(list)).map(GetSpan::span));
        }
        walk::walk_call_expression(self, call);
    }
}
