//! What edition 2 must know of a whole program before it marks the program's statements.

use std::collections::HashSet;

use oxc::{
    ast::ast::{
        Argument, CallExpression, Declaration, ExportDefaultDeclaration, ExportDefaultDeclarationKind, ExportSpecifier,
        Expression, IdentifierReference, Program, Statement,
    },
    ast_visit::{Visit, walk},
    span::{GetSpan, Span},
};

/// These methods of an array take a promise for `true`.
const TESTING_METHODS: [&str; 7] = ["filter", "find", "findIndex", "findLast", "some", "every", "sort"];

#[derive(Default)]
pub struct Survey<'a> {
    /// The variables that are listed in a `Promise.race` or a `Promise.any`.
    pub raced: HashSet<&'a str>,
    /// Each async function that is passed to one of the [`TESTING_METHODS`].
    pub async_tests: Vec<(&'a str, Span)>,
    /// The function that holds the script's work, if nothing calls it: `main`, or the one that nothing else uses.
    pub uncalled: Option<&'a str>,
    /// The names that the program uses, except where a function uses its own.
    used: HashSet<&'a str>,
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
            survey.visit_statement(statement);
        }
        let functions = program.body.iter().filter_map(|statement| Some((declared_function(statement)?, statement)));
        let unused: Vec<_> = functions.filter(|(name, _)| !survey.used.contains(name)).collect();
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

    pub fn uses(&self, name: &str) -> bool {
        self.used.contains(name)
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

/// The name of the function that a statement declares.
fn declared_function<'a>(statement: &Statement<'a>) -> Option<&'a str> {
    let declaration = match statement {
        Statement::ExportDeclaration(export) => &export.declaration,
        Statement::ExportDefaultDeclaration(export) => {
            let ExportDefaultDeclarationKind::FunctionDeclaration(function) = &export.declaration else { return None };
            return Some(function.id.as_ref()?.name.as_str());
        }
        other => other.as_declaration()?,
    };
    match declaration {
        Declaration::FunctionDeclaration(function) => Some(function.id.as_ref()?.name.as_str()),
        Declaration::VariableDeclaration(variables) => match &variables.declarations[..] {
            [variable] if variable.init.as_ref()?.without_parentheses().is_function() => {
                Some(variable.id.get_binding_identifier()?.name.as_str())
            }
            _ => None,
        },
        _ => None,
    }
}

impl<'a> Visit<'a> for Survey<'a> {
    fn visit_identifier_reference(&mut self, reference: &IdentifierReference<'a>) {
        self.used.extend(Some(reference.name.as_str()).filter(|name| Some(*name) != self.within));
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
            walk::walk_export_default_declaration(self, export);
        }
    }

    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        self.called.extend(call.callee.get_identifier_reference().map(|callee| callee.name.as_str()));
        let method = call.callee.as_member_expression().and_then(|member| member.static_property_name());
        if let Some(method) = TESTING_METHODS.into_iter().find(|known| Some(*known) == method) {
            self.async_tests.extend(match call.arguments.first() {
                Some(Argument::ArrowFunctionExpression(test)) if test.r#async => Some((method, test.span)),
                Some(Argument::FunctionExpression(test)) if test.r#async => Some((method, test.span)),
                _ => None,
            });
        }
        if let Some(Argument::ArrayExpression(runners)) = call.arguments.first()
            && ["race", "any"].iter().any(|name| call.callee.is_specific_member_access("Promise", name))
        {
            let variables = runners
                .elements
                .iter()
                .filter_map(|runner| runner.as_expression().and_then(Expression::get_identifier_reference));
            self.raced.extend(variables.map(|variable| variable.name.as_str()));
        }
        walk::walk_call_expression(self, call);
    }
}
