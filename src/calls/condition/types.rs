//! Finds the parts of a condition whose types never fit. The type of `input` is open, but every other value has one.

use cel::{
    Context, ExecutionError, IdedExpr, Value,
    common::ast::{Expr, LiteralValue},
};

use super::tree::parts_of;

/// Evaluates each part of the condition with a sample of the right type in place of what only a call can tell.
pub fn check(mut condition: IdedExpr, context: &Context<'_, '_>) -> Result<(), String> {
    check_part(&mut condition, context)?;
    match context.resolve(&condition) {
        Ok(Value::Bool(_)) | Err(_) => Ok(()),
        Ok(_) => Err("it is neither true nor false".into()),
    }
}

fn check_part(node: &mut IdedExpr, context: &Context<'_, '_>) -> Result<(), String> {
    let text = |text: &str| Expr::Literal(LiteralValue::String(text.to_owned().into()));
    match &node.expr {
        Expr::Ident(name) if name == "tool" || name == "caller" => node.expr = text("sample"),
        Expr::Comprehension(each) if each.iter_var == "tool" || each.iter_var == "caller" => return Ok(()),
        _ => parts_of(node).into_iter().try_for_each(|part| check_part(part, context))?,
    }
    if let Expr::Call(call) = &mut node.expr
        && let Some(argument) = call.args.first_mut()
    {
        match &*call.func_name {
            "timestamp" => argument.expr = text("2000-01-01T00:00:00Z"),
            "duration" => argument.expr = text("1s"),
            _ => {}
        }
    }
    let problem = match (&node.expr, context.resolve(node)) {
        (Expr::Select(select), Err(_)) if !matches!(context.resolve(&select.operand), Ok(Value::Map(_)) | Err(_)) => {
            format!("only a map has a field such as {0}; to call a function, write {0}()", select.field)
        }
        (_, Err(error @ (ExecutionError::NoSuchOverload(_) | ExecutionError::ValuesNotComparable(..)))) => {
            format!("the types in a part of it never fit: {error}")
        }
        _ => return Ok(()),
    };
    Err(problem)
}
