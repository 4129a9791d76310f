//! Stops a condition whose loops take too long. The CEL interpreter has no limit of its own.

use std::{
    cell::Cell,
    mem::take,
    time::{Duration, Instant},
};

use cel::{
    IdedExpr,
    common::{
        ast::{CallExpr, Expr, operators::CONDITIONAL},
        types::CelBool,
        value::CowVal,
    },
    context::VariableResolver,
};

use super::tree::parts_of;

/// A variable that exists only until the deadline. No operator can write this name.
const IN_TIME: &str = "@in_time";

thread_local! {
    /// `None` once the deadline has been missed.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub struct Clock;

impl VariableResolver for Clock {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        (variable == IN_TIME).then_some(())?;
        DEADLINE.set(DEADLINE.get().filter(|deadline| Instant::now() < *deadline));
        DEADLINE.get().map(|_| CowVal::Owned(Box::new(CelBool::from(true))))
    }
}

/// `None` if a loop was cut short. `evaluate` must use a context that has the [`Clock`].
pub fn within<T>(time: Duration, evaluate: impl FnOnce() -> T) -> Option<T> {
    DEADLINE.set(Some(Instant::now() + time));
    let result = evaluate();
    DEADLINE.get().map(|_| result)
}

/// Makes each use of a variable inside a loop fail after the deadline, so that the remaining rounds cost almost nothing.
pub fn watch_loops(node: &mut IdedExpr, is_in_loop: bool) {
    let watch = |inner: &mut IdedExpr| watch_loops(inner, is_in_loop);
    match &mut node.expr {
        // A name with `@` is a loop's own accumulator, which the interpreter must recognise.
        Expr::Ident(name) if is_in_loop && !name.starts_with('@') => {
            let args = vec![IdedExpr { id: node.id, expr: Expr::Ident(IN_TIME.into()) }, node.clone(), take(node)];
            node.expr = Expr::Call(CallExpr { func_name: CONDITIONAL.into(), target: None, args });
        }
        Expr::Comprehension(each) => {
            watch(&mut each.iter_range);
            watch_loops(&mut each.loop_step, true);
        }
        _ => parts_of(node).into_iter().for_each(watch),
    }
}
