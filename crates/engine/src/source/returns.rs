//! Gives a top-level `return` its meaning, by making the module the body of a function.

use std::{ops::Range, rc::Rc};

use oxc::{
    ast::ast::{ExportDefaultDeclarationKind, Expression, Function, Program, ReturnStatement, Statement},
    ast_visit::Visit,
    semantic::ScopeFlags,
    span::{GetSpan, Span},
};

use super::{lines::Lines, mapped::Source};

/// `text` is taken before the script runs, which may declare or assign another.
const HEAD: &str =
    "await ((print, body) => body().then((value) => value === undefined || print(value)))(text, async () => {\n";
const TAIL: &str = "\n});";

pub fn is_in(program: &Program<'_>) -> bool {
    let mut finder = Finder { found: false };
    finder.visit_program(program);
    finder.found
}

/// `None` if the program has no top-level `return`.
pub fn wrap(program: &Program<'_>) -> Option<Source> {
    is_in(program).then_some(())?;

    let mut body = program.source_text.as_bytes().to_vec();
    let mut imports = String::new();
    if let Some(hashbang) = &program.hashbang {
        overwrite(&mut body, range(hashbang.span), "");
    }
    for statement in &program.body {
        let whole = range(statement.span());
        match statement {
            Statement::ImportDeclaration(_)
            | Statement::ExportAllDeclaration(_)
            | Statement::ExportFromDeclaration(_) => {
                // A function cannot hold it. An import takes effect first wherever it stands.
                imports.extend(["\n", &program.source_text[whole.clone()]]);
                overwrite(&mut body, whole, ";");
            }
            Statement::ExportNamedDeclaration(_) => overwrite(&mut body, whole, ";"),
            Statement::ExportDeclaration(export) => {
                overwrite(&mut body, whole.start..range(export.declaration.span()).start, ";");
            }
            Statement::ExportDefaultDeclaration(export) => {
                let is_named = match &export.declaration {
                    ExportDefaultDeclarationKind::FunctionDeclaration(function) => function.id.is_some(),
                    ExportDefaultDeclarationKind::ClassDeclaration(class) => class.id.is_some(),
                    _ => false,
                };
                let keywords = whole.start..range(export.declaration.span()).start;
                overwrite(&mut body, keywords, if is_named { ";" } else { ";0," });
            }
            _ => {}
        }
    }
    let body = String::from_utf8(body).ok()?;
    let wrapped_lines = Some(Lines::new(&body).count());
    Some(Source { code: Rc::new([HEAD, &body, TAIL, &imports].concat()), wrapped_lines, ..Source::default() })
}

fn range(span: Span) -> Range<usize> {
    span.start as usize..span.end as usize
}

/// Pads `text` with spaces, and keeps the line breaks.
fn overwrite(source: &mut [u8], range: Range<usize>, text: &str) {
    let replacements = text.bytes().chain(std::iter::repeat(b' '));
    let bytes = source[range].iter_mut().filter(|byte| !matches!(byte, b'\n' | b'\r'));
    bytes.zip(replacements).for_each(|(byte, replacement)| *byte = replacement);
}

struct Finder {
    found: bool,
}

impl<'a> Visit<'a> for Finder {
    fn visit_return_statement(&mut self, _: &ReturnStatement<'a>) {
        self.found = true;
    }

    fn visit_function(&mut self, _: &Function<'a>, _: ScopeFlags) {}

    fn visit_expression(&mut self, _: &Expression<'a>) {}
}
