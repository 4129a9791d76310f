//! Finds a call to a tool that does not exist, so that the script fails before it has done half its work.

use std::collections::HashSet;

use oxc::{
    ast::ast::{
        BinaryExpression, BindingIdentifier, CallExpression, Expression, MemberExpression, Program, StringLiteral,
    },
    ast_visit::{Visit, walk},
};

/// More than any name that is worth quoting.
const NAME_BYTES: usize = 120;
/// What every object has, and so `tools` too.
const INHERITED: [&str; 3] = ["hasOwnProperty", "propertyIsEnumerable", "toString"];

impl<'a> ToolUses<'a> {
    pub fn of(program: &Program<'a>) -> Self {
        let mut uses = Self::default();
        if program.source_text.contains("tools") {
            uses.visit_program(program);
        }
        uses
    }

    /// Whether `tools.name` is sure to be the tool of that name, or nothing.
    pub fn is_tool(&self, name: &str) -> bool {
        !self.is_shadowed && !INHERITED.contains(&name)
    }

    /// Whether the script may test for the tool, or assign it.
    pub fn is_tested_for(&self, name: &str) -> bool {
        self.members.contains(name) || self.strings.contains(name)
    }

    /// The name and offset of the first call to a tool that is not among `tools`.
    pub fn first_missing(&self, tools: &str) -> Option<(String, usize)> {
        let mut doubtful: HashSet<_> = self.calls.iter().map(|call| call.name).collect();
        doubtful.retain(|name| self.is_tool(name) && !self.is_tested_for(name));
        for tool in tools.lines() {
            if doubtful.is_empty() {
                return None;
            }
            doubtful.remove(tool);
        }
        let &Call { name, method, offset } = self.calls.iter().find(|call| doubtful.contains(call.name))?;
        let name = method.map_or_else(|| name.into(), |method| format!("{name}.{method}"));
        Some((name[..name.floor_char_boundary(NAME_BYTES)].into(), offset))
    }
}

/// The name in `tools.name(…)`.
pub fn called_tool<'a>(call: &CallExpression<'a>) -> Option<&'a str> {
    tool_name(as_member(&call.callee).filter(|_| !call.optional)?)
}

struct Call<'a> {
    name: &'a str,
    /// Models also write `tools.server.tool()` for `tools.server__tool()`.
    method: Option<&'a str>,
    offset: usize,
}

#[derive(Default)]
pub struct ToolUses<'a> {
    calls: Vec<Call<'a>>,
    /// Members of `tools` that are used in some other way.
    members: HashSet<&'a str>,
    /// A string may be a test too, as in `Object.keys(tools).includes("name")`.
    strings: HashSet<&'a str>,
    is_shadowed: bool,
}

fn tool_name<'a>(member: &MemberExpression<'a>) -> Option<&'a str> {
    member.static_property_name().filter(|_| member.object().is_specific_id("tools"))
}

fn as_member<'e, 'a>(expression: &'e Expression<'a>) -> Option<&'e MemberExpression<'a>> {
    expression.as_member_expression().filter(|member| !member.optional())
}

impl<'a> Visit<'a> for ToolUses<'a> {
    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        let called = as_member(&call.callee).filter(|_| !call.optional).and_then(|member| match tool_name(member) {
            Some(name) => Some((name, None)),
            None => Some((tool_name(as_member(member.object())?)?, Some(member.static_property_name()?))),
        });
        let Some((name, method)) = called else { return walk::walk_call_expression(self, call) };
        self.calls.push(Call { name, method, offset: call.span.start as usize });
        // A string in a tool's input is data, and no test for a tool.
        let strings = std::mem::take(&mut self.strings);
        self.visit_arguments(&call.arguments);
        self.strings = strings;
    }

    fn visit_member_expression(&mut self, member: &MemberExpression<'a>) {
        self.members.extend(tool_name(member));
        walk::walk_member_expression(self, member);
    }

    fn visit_binary_expression(&mut self, binary: &BinaryExpression<'a>) {
        if let Expression::StringLiteral(name) = &binary.left
            && binary.operator.is_in()
            && binary.right.is_specific_id("tools")
        {
            self.members.insert(name.value.as_str());
        }
        walk::walk_binary_expression(self, binary);
    }

    fn visit_string_literal(&mut self, literal: &StringLiteral<'a>) {
        self.strings.insert(literal.value.as_str());
    }

    fn visit_binding_identifier(&mut self, binding: &BindingIdentifier<'a>) {
        self.is_shadowed |= binding.name == "tools";
    }
}
