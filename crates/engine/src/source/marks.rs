//! Marks the values that the cell waits for, calls or prints, by passing each to a function of `ending`.

use cellhost_frames::ScriptRules;
use oxc::{
    ast::ast::{ExportDefaultDeclarationKind, Expression, ExpressionStatement, Function, Program, Statement},
    ast_visit::Visit,
    semantic::ScopeFlags,
    span::{GetSpan, Span},
};

use super::{
    lines::{Lines, Position},
    survey::{Survey, only_declares},
};

/// Calls of these never give a promise, nor a value that is worth printing.
const SILENT: [&str; 6] = ["text", "store", "notify", "exit", "setTimeout", "setInterval"];

/// The marked code, and the position and size of each insertion in it.
pub fn insert(program: &Program<'_>, rules: ScriptRules) -> (String, Vec<(Position, usize)>) {
    let (insertions, last, closing) = Default::default();
    let mut marker = Marker { source: program.source_text, survey: Survey::of(program), insertions, last, closing };
    if !marker.mark_entry(program, rules) {
        find_last(&program.body, &mut marker.last);
    }
    for statement in &program.body {
        match statement {
            Statement::ExpressionStatement(statement) => marker.mark_statement(statement, true),
            other => marker.visit_statement(other),
        }
    }
    // Under later rules, the engine throws for these.
    if !rules.catch_slips() {
        for (method, test) in marker.survey.async_tests.clone() {
            marker.announce(test, &format!("asyncTest('{method}')"));
        }
    }
    // A mark inside a function shows in that function's text, which a stored pause may have sent to a tool.
    if rules.follow_edition_2() {
        for list in marker.survey.lists_of_functions.clone() {
            marker.announce(list, "dropped()");
        }
        for body in marker.survey.async_loops.clone() {
            if body.source_text(marker.source).contains("await") {
                marker.announce(body, "asyncLoop()");
            }
        }
    }
    marker.apply()
}

/// The expression statements that the program can end with.
fn find_last(statements: &[Statement<'_>], found: &mut Vec<Span>) {
    let runs = |statement: &&Statement<'_>| {
        !matches!(statement, Statement::FunctionDeclaration(_) | Statement::EmptyStatement(_))
    };
    match statements.iter().rfind(runs) {
        Some(Statement::ExpressionStatement(statement)) => found.push(statement.span),
        Some(Statement::BlockStatement(block)) => find_last(&block.body, found),
        Some(Statement::IfStatement(choice)) => {
            for branch in [&choice.consequent].into_iter().chain(&choice.alternate) {
                find_last(std::slice::from_ref(branch), found);
            }
        }
        Some(Statement::TryStatement(attempt)) => {
            find_last(&attempt.block.body, found);
            attempt.handler.iter().for_each(|handler| find_last(&handler.body.body, found));
        }
        _ => {}
    }
}

struct Marker<'a> {
    source: &'a str,
    survey: Survey<'a>,
    insertions: Vec<(u32, String)>,
    last: Vec<Span>,
    /// A mark that goes after the source.
    closing: Option<String>,
}

impl Marker<'_> {
    /// Says whether the source has a function to call, or a default export.
    fn mark_entry(&mut self, program: &Program<'_>, rules: ScriptRules) -> bool {
        let default = program.body.iter().find_map(|statement| match statement {
            Statement::ExportDefaultDeclaration(export) => Some(export),
            _ => None,
        });
        let counts_as_called = |name| match rules {
            ScriptRules::StoredEdition2 => self.survey.mentions(name),
            _ => self.survey.may_call(name),
        };
        let name = match (default.map(|export| &export.declaration), self.survey.default_function()) {
            (_, Some(name)) if counts_as_called(name) => {
                self.watch(name);
                return false;
            }
            (_, Some(name)) => name,
            (Some(ExportDefaultDeclarationKind::ClassDeclaration(_)), None) => return false,
            (Some(ExportDefaultDeclarationKind::Identifier(value)), None) if self.survey.calls(&value.name) => {
                self.watch(&value.name);
                return false;
            }
            (Some(value), None) => {
                self.wrap(value.span(), "entry");
                self.insertions.push((value.span().end, ";".into()));
                return true;
            }
            (None, None) => match self.survey.uncalled {
                // A function that takes arguments is a helper, and would act on `undefined`.
                Some(name) if only_declares(program) && (!rules.follow_edition_2() || !self.survey.is_helper(name)) => {
                    name
                }
                uncalled => {
                    let any_unused = || self.survey.first_unused.filter(|_| only_declares(program));
                    if let Some(name) = uncalled.or_else(|| self.survey.main_function()).or_else(any_unused) {
                        self.watch(name);
                    }
                    return false;
                }
            },
        };
        self.closing = Some(format!("entry({name})"));
        true
    }

    /// Has `call` made just before the expression is evaluated, and leaves its value as it is.
    fn announce(&mut self, expression: Span, call: &str) {
        self.insertions
            .extend([(expression.start, format!("(import.meta.cell.{call}, ")), (expression.end, ")".into())]);
    }

    /// Has the cell say so if the function never runs.
    fn watch(&mut self, function: &str) {
        self.closing = Some(format!("watch({function}, '{function}')"));
    }

    fn mark_statement(&mut self, statement: &ExpressionStatement<'_>, is_outermost: bool) {
        let (expression, before) = (statement.expression.without_parentheses(), self.insertions.len());
        let is_silent = matches!(expression, Expression::CallExpression(call)
            if SILENT.iter().any(|name| call.callee.is_specific_id(name)));
        if self.last.contains(&statement.span) && !is_silent && !expression.is_void() {
            self.wrap(statement.expression.span(), if expression.is_function() { "entry" } else { "last" });
            // Inside the mark, only the last operand of a sequence would be seen.
            if let Expression::SequenceExpression(sequence) = expression {
                self.wrap(statement.expression.span(), "");
                sequence.expressions.iter().for_each(|operand| self.keep(operand, is_outermost));
            }
        } else if expression.is_function() {
            self.wrap(statement.expression.span(), "dropped");
        } else if !is_silent {
            self.keep(expression, is_outermost);
        }
        // Without a semicolon, a next line that starts with a parenthesis would call the mark's result.
        if self.insertions.len() > before && statement.span.end == statement.expression.span().end {
            self.insertions.push((statement.span.end, ";".into()));
        }
    }

    fn keep(&mut self, expression: &Expression<'_>, is_outermost: bool) {
        match expression.without_parentheses() {
            Expression::UnaryExpression(unary) if unary.operator.is_void() => self.keep(&unary.argument, is_outermost),
            Expression::SequenceExpression(sequence) => {
                sequence.expressions.iter().for_each(|operand| self.keep(operand, is_outermost));
            }
            Expression::LogicalExpression(logical) if !is_outermost => self.keep(&logical.right, false),
            Expression::AwaitExpression(_) | Expression::UpdateExpression(_) => {}
            other if variable_behind(other).is_some_and(|name| self.survey.raced.contains(name)) => {}
            other if is_outermost || may_start_work(other) => self.wrap(other.span(), "keep"),
            _ => {}
        }
    }

    /// An empty name gives plain parentheses.
    fn wrap(&mut self, span: Span, function: &str) {
        let opening = if function.is_empty() { "(".into() } else { format!(" import.meta.cell.{function}(") };
        self.insertions.extend([(span.start, opening), (span.end, ")".into())]);
    }

    fn apply(mut self) -> (String, Vec<(Position, usize)>) {
        // The sort is stable, so insertions at one place stay in the order in which they were made.
        self.insertions.sort_by_key(|(at, _)| *at);
        let (mut code, mut copied, mut offsets) = (String::new(), 0, Vec::new());
        for (at, text) in &self.insertions {
            code += &self.source[std::mem::replace(&mut copied, *at as usize)..*at as usize];
            offsets.push((code.len(), text.len()));
            code += text;
        }
        code += &self.source[copied..];
        code.extend(self.closing.map(|mark| format!("\n;import.meta.cell.{mark}")));
        let lines = Lines::new(&code);
        let inserted = offsets.into_iter().map(|(offset, bytes)| (lines.position(offset), bytes)).collect();
        (code, inserted)
    }
}

/// The variable in `name = …` or `name.catch(…)`. If a race waits for that variable, the cell must not wait for it again.
fn variable_behind<'e>(expression: &'e Expression<'_>) -> Option<&'e str> {
    match expression {
        Expression::AssignmentExpression(assignment) if assignment.left.as_member_expression().is_none() => {
            assignment.left.get_identifier_name()
        }
        Expression::CallExpression(call) => {
            let member =
                call.callee.as_member_expression().filter(|member| member.static_property_name() == Some("catch"))?;
            Some(member.object().get_identifier_reference()?.name.as_str())
        }
        _ => None,
    }
}

/// A mark costs a call, so inside a loop or a block it goes only where a promise is likely: not on `list.push(x)`.
fn may_start_work(expression: &Expression<'_>) -> bool {
    let Expression::CallExpression(call) = expression else { return false };
    call.callee.as_member_expression().is_none_or(|member| {
        ["tools", "Promise"].iter().any(|name| member.object().is_specific_id(name))
            || matches!(member.static_property_name(), Some("then" | "catch" | "finally"))
    })
}

/// Visits the statements that are in no function.
impl<'a> Visit<'a> for Marker<'_> {
    fn visit_expression_statement(&mut self, statement: &ExpressionStatement<'a>) {
        self.mark_statement(statement, false);
    }

    fn visit_function(&mut self, _: &Function<'a>, _: ScopeFlags) {}

    fn visit_expression(&mut self, _: &Expression<'a>) {}
}

#[cfg(test)]
mod tests {
    use oxc::{allocator::Allocator, span::SourceType};
    use proptest::prelude::*;

    use super::*;
    use crate::source::typescript::parse;

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn marks_change_no_statements_border(parts in prop::collection::vec(prop::sample::select(&[
            "f()", "void f(), g()", "(a, b)", "(() => 1)", "x++", "await f()", "if (a) f()", "else(g)()", "{ f() }",
            "do f()", "while (a)", "try { f() } catch { 1 }", "[1].map(f)", "`é`", "a.some(async x => x)",
            "function h() {}", "// note",
            "export default () => 1", ";", "\n", "\n", "\n",
        ][..]), 0..8)) {
            let (arena, source) = (Allocator::default(), parts.concat());
            if let Ok(program) = parse(&arena, &source, SourceType::mjs()) {
                let (code, _) = insert(&program, ScriptRules::Own);
                let count = |program: &Program<'_>| {
                    program.body.iter().filter(|statement| !matches!(statement, Statement::EmptyStatement(_))).count()
                };
                let marked = parse(&arena, &code, SourceType::mjs()).ok();
                let added = usize::from(code.contains("\n;import.meta"));
                prop_assert_eq!(marked.as_ref().map(count), Some(count(&program) + added), "{}", code);
            }
        }
    }
}
