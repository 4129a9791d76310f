//! Strips TypeScript, with oxc.

use std::path::Path;

use oxc::{
    allocator::Allocator,
    ast::{
        ast::{Expression, Program, TSType, TSTypeParameterInstantiation},
        builder::AstBuilder,
    },
    ast_visit::{Visit, VisitMut, walk_mut},
    codegen::{Codegen, CodegenOptions},
    diagnostics::Diagnostics,
    parser::{ParseOptions, Parser},
    semantic::SemanticBuilder,
    span::SourceType,
    transformer::{TransformOptions, Transformer},
};

use super::lines::{CELL_FILE, Lines, Position};

pub struct Mistake {
    pub message: String,
    pub offset: usize,
}

/// Allows a top-level `return`.
pub fn parse<'a>(arena: &'a Allocator, source: &'a str, language: SourceType) -> Result<Program<'a>, Mistake> {
    let options = ParseOptions { allow_return_outside_function: true, ..ParseOptions::default() };
    let parsed = Parser::new(arena, source, language).with_options(options).parse();
    first_mistake(&parsed.diagnostics).map(|()| parsed.program)
}

/// Whether a source that parses as JavaScript was meant as TypeScript, as `new Set<string>([])` is.
pub fn has_type_arguments(arena: &Allocator, source: &str) -> bool {
    #[derive(Default)]
    struct Finder {
        has_arguments: bool,
        /// In `f(a < b, c > (d))` the supposed types are variables.
        names_a_variable: bool,
    }

    impl<'a> Visit<'a> for Finder {
        fn visit_ts_type_parameter_instantiation(&mut self, arguments: &TSTypeParameterInstantiation<'a>) {
            self.has_arguments = true;
            self.names_a_variable |= arguments.params.iter().any(|argument| match argument {
                TSType::TSTypeReference(reference) => !reference.type_name.to_string().starts_with(char::is_uppercase),
                other => matches!(other, TSType::TSLiteralType(_)),
            });
        }
    }

    let mut finder = Finder::default();
    if source.contains(">(")
        && let Ok(program) = parse(arena, source, SourceType::ts().with_module(true))
    {
        finder.visit_program(&program);
    }
    finder.has_arguments && !finder.names_a_variable
}

/// Looks harder, for the mistakes that QuickJS reports without a position, such as those in a regular expression.
pub fn find_mistake(source: &str) -> Option<Mistake> {
    let (arena, mut options) = (Allocator::default(), ParseOptions::default());
    (options.allow_return_outside_function, options.parse_regular_expression) = (true, true);
    let parsed = Parser::new(&arena, source, SourceType::ts().with_module(true)).with_options(options).parse();
    let check = || SemanticBuilder::new().with_check_syntax_error(true).build(&parsed.program).diagnostics;
    first_mistake(&parsed.diagnostics).and_then(|()| first_mistake(&check())).err()
}

/// The JavaScript, and for each of its tokens where it is and where it was.
pub fn strip(arena: &Allocator, source: &str) -> Result<(String, Vec<(Position, Position)>), Mistake> {
    let mut program = parse(arena, source, SourceType::ts().with_module(true))?;
    let scoping = SemanticBuilder::new().with_enum_eval(true).build(&program).semantic.into_scoping();
    let mut options = TransformOptions::default();
    // An import that is never used still fails, as it does in JavaScript.
    options.typescript.only_remove_type_imports = true;
    let transformer = Transformer::new(arena, Path::new(CELL_FILE), &options);
    first_mistake(&transformer.build_with_scoping(scoping, &mut program).diagnostics)?;
    LongNumbers(arena).visit_program(&mut program);

    let options = CodegenOptions { source_map_path: Some(CELL_FILE.into()), ..CodegenOptions::default() };
    let printed = Codegen::new().with_options(options).build(&program);
    let (mut now, mut before) = (Columns::new(&printed.code), Columns::new(source));
    let tokens = printed.map.iter().flat_map(|map| map.get_tokens());
    let moved = tokens
        .map(|token| {
            (
                now.locate(token.get_dst_line(), token.get_dst_col()),
                before.locate(token.get_src_line(), token.get_src_col()),
            )
        })
        .collect();
    Ok((printed.code, moved))
}

/// The printer writes a number from its value, which has lost digits. It writes a name as it is.
struct LongNumbers<'a>(&'a Allocator);

impl<'a> VisitMut<'a> for LongNumbers<'a> {
    fn visit_expression(&mut self, expression: &mut Expression<'a>) {
        if let Expression::NumericLiteral(number) = expression
            && let Some(written) = number.raw.filter(|_| number.value >= 1e15)
        {
            let in_parentheses = self.0.alloc_str(&format!("({written})"));
            *expression = Expression::new_identifier(number.span, in_parentheses, &AstBuilder::new(self.0));
        } else {
            walk_mut::walk_expression(self, expression);
        }
    }
}

fn first_mistake(diagnostics: &Diagnostics) -> Result<(), Mistake> {
    let mistakes = diagnostics.errors().map(|error| {
        let label = error.labels.iter().find(|label| label.primary()).or(error.labels.first());
        Mistake { message: error.message.to_string(), offset: label.map_or(0, |label| label.offset() as usize) }
    });
    mistakes.min_by_key(|mistake| mistake.offset).map_or(Ok(()), Err)
}

/// Turns a source map's columns, which count UTF-16 units from 0, into the engine's.
struct Columns<'a> {
    lines: Lines<'a>,
    /// The latest line, and the offset in it of each unit.
    latest: Option<(usize, Vec<u32>)>,
}

impl<'a> Columns<'a> {
    fn new(text: &'a str) -> Self {
        Self { lines: Lines::new(text), latest: None }
    }

    fn locate(&mut self, line: u32, units: u32) -> Position {
        let line = line as usize + 1;
        self.latest.take_if(|(latest, _)| *latest != line);
        let (_, offsets) = self.latest.get_or_insert_with(|| {
            let characters = self.lines.line(line).unwrap_or_default().char_indices();
            (line, characters.flat_map(|(at, c)| std::iter::repeat_n(at as u32, c.len_utf16())).collect())
        });
        Position { line, column: offsets.get(units as usize).or(offsets.last()).map_or(0, |&at| at as usize) + 1 }
    }
}
