//! Bounds what one evaluation may use.
//!
//! The library counts iterations only, and a value can double with each call or binding. So wherever an expression
//! makes a value, a call is put around it that charges the value's size.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use cel::{
    Context, Env, ExecutionError, Interrupt, RuntimeOptions,
    common::{
        ast::{CallExpr, EntryExpr, Expr, IdedExpr, operators},
        functions::Function,
        types::{CelBytes, CelList, CelMap, CelOptional, CelString, DYN_TYPE},
        value::{CowVal, Val},
    },
};
use parking_lot::Mutex;

pub(super) const MAX_ITERATIONS: u64 = 250_000;
const MAX_BYTES: usize = 64 << 20;
const MAX_TIME: Duration = Duration::from_secs(2);
/// What any value takes, besides its content.
const VALUE_BYTES: usize = 32;
/// A product is an upper bound that real calls stay far below, so only this part of it is charged.
const PRODUCT_DIVISOR: usize = 4;

const MADE: &str = "@made";
const FACTOR: &str = "@factor";
const TIMES: &str = "@times";
const SQUARED: &str = "@squared";

#[derive(Default)]
struct Account {
    bytes: usize,
    /// The lengths of operands that wait for their partner.
    factors: Vec<usize>,
}

thread_local! {
    /// The library passes its functions no context.
    static ACCOUNT: RefCell<Account> = RefCell::default();
}

pub(super) fn install(env: &mut Env) {
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    let meters: [(&str, Function); 4] = [
        (MADE, |args| charge(args, |value, _| size(value))),
        (SQUARED, |args| charge(args, |value, _| len(value).saturating_pow(2) / PRODUCT_DIVISOR)),
        (TIMES, |args| {
            charge(args, |value, factors| len(value).saturating_mul(factors.pop().unwrap_or(1)) / PRODUCT_DIVISOR)
        }),
        (FACTOR, |args| {
            charge(args, |value, factors| {
                factors.push(len(value));
                0
            })
        }),
    ];
    for (name, meter) in meters {
        env.add_overload(name, name, vec![DYN_TYPE], meter).expect("no expression can spell these names");
    }
}

fn charge<'b, 'v>(
    mut args: Vec<CowVal<'b, 'v>>,
    cost: fn(&dyn Val, &mut Vec<usize>) -> usize,
) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let value = args.swap_remove(0);
    ACCOUNT.with_borrow_mut(|account| {
        account.bytes = account.bytes.saturating_add(cost(value.as_ref(), &mut account.factors));
        // `||` and `&&` would absorb any other error.
        if account.bytes > MAX_BYTES { Err(ExecutionError::Interrupted) } else { Ok(value) }
    })
}

fn len(value: &dyn Val) -> usize {
    (value.downcast_ref::<CelString>().map(|text| text.inner().len()))
        .or_else(|| value.downcast_ref::<CelBytes>().map(|bytes| bytes.inner().len()))
        .or_else(|| value.downcast_ref::<CelList>().map(|list| list.inner().len()))
        .unwrap_or(0)
}

fn size(value: &dyn Val) -> usize {
    let content = if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| size(item.as_ref())).sum()
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().map(|(key, item)| size(key.inner()) + size(item.as_ref())).sum()
    } else if let Some(optional) = value.downcast_ref::<CelOptional>() {
        optional.inner().map_or(0, size)
    } else {
        len(value)
    };
    VALUE_BYTES + content
}

/// Puts the charging calls into an expression. Returns whether it has a loop.
pub(super) fn meter(node: &mut IdedExpr) -> bool {
    let all = |nodes: Vec<&mut IdedExpr>| nodes.into_iter().map(meter).filter(|loops| *loops).count() > 0;
    let items = |nodes: Vec<&mut IdedExpr>| {
        let loops = nodes.into_iter().map(|node| (meter(node), wrap(node, MADE)).0);
        loops.filter(|loops| *loops).count() > 0
    };
    match &mut node.expr {
        Expr::Select(select) => meter(&mut select.operand),
        // As in `x in ["a", "b"]`: whatever keeps the list pays for it. A loop's step is a list of one.
        Expr::List(list) if list.elements.len() > 1 && list.elements.iter().all(is_literal) => false,
        Expr::List(list) => items(list.elements.iter_mut().collect()),
        Expr::Map(map) => items(
            (map.entries.iter_mut())
                .filter_map(|entry| if let EntryExpr::MapEntry(entry) = &mut entry.expr { Some(entry) } else { None })
                .flat_map(|entry| [&mut entry.key, &mut entry.value])
                .collect(),
        ),
        Expr::Comprehension(each) => {
            let each = &mut **each;
            all(vec![&mut each.iter_range, &mut each.accu_init, &mut each.loop_step, &mut each.result]);
            true
        }
        // The library knows a loop's own steps by their shape, and then adds to the result in place.
        Expr::Call(call) if call.args.first().is_some_and(is_accumulator) => {
            let rest = call.args.iter_mut().skip(1).collect();
            if call.func_name.starts_with(char::is_alphabetic) { items(rest) } else { all(rest) }
        }
        Expr::Call(call) => {
            let loops = all(call.target.as_deref_mut().into_iter().chain(&mut call.args).collect());
            meter_products(call);
            if call.func_name == operators::ADD || call.func_name.starts_with(char::is_alphabetic) {
                wrap(node, MADE);
            }
            loops
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => false,
    }
}

fn is_literal(node: &IdedExpr) -> bool {
    matches!(node.expr, Expr::Literal(_))
}

fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name == "@result")
}

/// These cost the product of two lengths, which must be known before they run. Arguments are evaluated first.
fn meter_products(call: &mut CallExpr) {
    let Some(target) = call.target.as_deref_mut() else { return };
    match (call.func_name.as_str(), call.args.as_mut_slice()) {
        ("distinct", []) => wrap(target, SQUARED),
        ("replace", [_, factor, ..]) | ("join", [factor]) => {
            wrap(factor, FACTOR);
            wrap(target, TIMES);
        }
        ("contains" | "equivalent" | "intersects", [first, second]) => {
            wrap(first, FACTOR);
            wrap(second, TIMES);
        }
        _ => {}
    }
}

fn wrap(node: &mut IdedExpr, meter: &str) {
    let inner = std::mem::take(node);
    node.id = inner.id;
    node.expr = Expr::Call(CallExpr { func_name: meter.into(), target: None, args: vec![inner] });
}

/// Stops loops whose steps are few but slow. It holds the time of the last step, and the time used.
pub(super) struct Clock(Mutex<(Instant, Duration)>);

impl Clock {
    pub fn start() -> Self {
        Self(Mutex::new((Instant::now(), Duration::ZERO)))
    }
}

impl Interrupt for Clock {
    fn is_interrupted(&self) -> bool {
        let ((last, used), now) = (&mut *self.0.lock(), Instant::now());
        // A pause of the whole process must not fail a sound expression.
        *used += (now - std::mem::replace(last, now)).min(MAX_TIME / 10);
        *used > MAX_TIME
    }
}

/// Evaluates a [`meter`]ed expression with a fresh account. The outer error says which limit it passed.
pub(super) fn run(expression: &IdedExpr, context: &Context) -> Result<cel::ResolveResult, String> {
    let result = cel::Value::resolve(expression, context);
    let limit = match result {
        _ if ACCOUNT.take().bytes > MAX_BYTES => format!("{} MiB of values", MAX_BYTES >> 20),
        Err(ExecutionError::IterationBudgetExceeded { .. }) => format!("{MAX_ITERATIONS} iterations"),
        Err(ExecutionError::Interrupted) => format!("{} s", MAX_TIME.as_secs()),
        result => return Ok(result),
    };
    Err(format!("it exceeds its budget: the limit is {limit}"))
}
