//! Finds a call that is written as a condition although it gives a promise, which always counts as true.

use std::collections::{HashMap, HashSet};

use oxc::{
    ast::ast::{
        AssignmentExpression, BindingIdentifier, CallExpression, ConditionalExpression, DoWhileStatement, Expression,
        ForStatement, Function, IfStatement, LogicalExpression, Program, UnaryExpression, VariableDeclarator,
        WhileStatement,
    },
    ast_visit::{Visit, walk},
    semantic::ScopeFlags,
};

use super::missing_tools::{ToolUses, called_tool};

/// The callee and offset of the first such call: of a tool, or of an async function that the script declares.
pub fn first_promise(program: &Program<'_>, uses: &ToolUses<'_>) -> Option<(String, usize)> {
    ["tools", "async"].iter().any(|word| program.source_text.contains(word)).then_some(())?;
    let mut finder = Finder::default();
    finder.visit_program(program);
    finder.tested.iter().find_map(|call| {
        let name = match called_tool(call) {
            Some(tool) => uses.is_tool(tool).then(|| format!("tools.{tool}"))?,
            None => {
                call.callee.get_identifier_reference().filter(|callee| finder.is_async(&callee.name))?.name.to_string()
            }
        };
        Some((name, call.span.start as usize))
    })
}

#[derive(Default)]
struct Finder<'a> {
    tested: Vec<&'a CallExpression<'a>>,
    async_functions: HashSet<&'a str>,
    /// How often each name is declared or assigned.
    definitions: HashMap<&'a str, usize>,
}

impl<'a> Finder<'a> {
    fn is_async(&self, name: &str) -> bool {
        self.async_functions.contains(name) && self.definitions.get(name) == Some(&1)
    }

    /// The left side of `&&` and `||` is noted when that operator is visited.
    fn note_test(&mut self, test: &Expression<'a>) {
        match self.alloc(test).without_parentheses() {
            Expression::CallExpression(call) => self.tested.push(call),
            Expression::LogicalExpression(logical) => self.note_test(&logical.right),
            _ => {}
        }
    }
}

impl<'a> Visit<'a> for Finder<'a> {
    fn visit_if_statement(&mut self, choice: &IfStatement<'a>) {
        self.note_test(&choice.test);
        walk::walk_if_statement(self, choice);
    }

    fn visit_conditional_expression(&mut self, choice: &ConditionalExpression<'a>) {
        self.note_test(&choice.test);
        walk::walk_conditional_expression(self, choice);
    }

    fn visit_while_statement(&mut self, repeat: &WhileStatement<'a>) {
        self.note_test(&repeat.test);
        walk::walk_while_statement(self, repeat);
    }

    fn visit_do_while_statement(&mut self, repeat: &DoWhileStatement<'a>) {
        self.note_test(&repeat.test);
        walk::walk_do_while_statement(self, repeat);
    }

    fn visit_for_statement(&mut self, repeat: &ForStatement<'a>) {
        if let Some(test) = &repeat.test {
            self.note_test(test);
        }
        walk::walk_for_statement(self, repeat);
    }

    fn visit_unary_expression(&mut self, unary: &UnaryExpression<'a>) {
        if unary.operator.is_not() {
            self.note_test(&unary.argument);
        }
        walk::walk_unary_expression(self, unary);
    }

    fn visit_logical_expression(&mut self, logical: &LogicalExpression<'a>) {
        // In `(cached || tools.get()) && …` the promise may be wanted as a value.
        if !matches!(logical.left.without_parentheses(), Expression::LogicalExpression(left) if !left.operator.is_and())
        {
            self.note_test(&logical.left);
        }
        walk::walk_logical_expression(self, logical);
    }

    fn visit_function(&mut self, function: &Function<'a>, flags: ScopeFlags) {
        if function.r#async && !function.generator {
            self.async_functions.extend(function.id.as_ref().map(|id| id.name.as_str()));
        }
        walk::walk_function(self, function, flags);
    }

    fn visit_variable_declarator(&mut self, variable: &VariableDeclarator<'a>) {
        let gives_promise = match &variable.init {
            Some(Expression::ArrowFunctionExpression(function)) => {
                let calls_tool = |body: &Expression<'_>| matches!(body, Expression::CallExpression(call) if called_tool(call).is_some());
                function.r#async || function.get_expression().is_some_and(calls_tool)
            }
            Some(Expression::FunctionExpression(function)) => function.r#async && !function.generator,
            _ => false,
        };
        if gives_promise {
            self.async_functions.extend(variable.id.get_binding_identifier().map(|id| id.name.as_str()));
        }
        walk::walk_variable_declarator(self, variable);
    }

    fn visit_binding_identifier(&mut self, binding: &BindingIdentifier<'a>) {
        *self.definitions.entry(binding.name.as_str()).or_default() += 1;
    }

    fn visit_assignment_expression(&mut self, assignment: &AssignmentExpression<'a>) {
        if let Some(name) = assignment.left.get_identifier_name() {
            *self.definitions.entry(name).or_default() += 1;
        }
        walk::walk_assignment_expression(self, assignment);
    }
}
