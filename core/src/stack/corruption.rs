//! The stack's checks name each invariant that is broken on purpose here.

use super::Stack;
use crate::backend::Window;
use crate::placement::Place;
use crate::pool::Source;
use crate::reuse::Stamp;
use crate::{Corruption, Fixed, LockedPool, Mark, Request};

type TestStack = Stack<Fixed<4>>;

/// Damages a stack of 1 KiB that has one block.
#[track_caller]
fn breaks(rule: &'static str, damage: fn(&mut TestStack)) {
    let supply = &mut Source::new(Window::new(0, 1024), ());
    let mut stack = TestStack::new(1024);
    let block = stack.take_slowly(&Request::new(256), 256, 0, supply, &mut ());
    assert_eq!((block.is_ok(), stack.check_held()), (true, Ok(1024)));
    damage(&mut stack);
    let expected = Corruption::unless(false, rule).unwrap_err();
    assert_eq!(stack.check_held(), Err(expected));
}

#[test]
fn damage_to_a_stack_is_found() {
    breaks("S1, S3: blocks and shadows are in order", |stack| {
        stack.top -= 1
    });
    breaks("S1: the peak is in the region", |stack| stack.high -= 1);
    breaks("S1: the peak is in the region", |stack| stack.high = 1025);
    breaks("S1: freed blocks are counted", |stack| stack.buried = 1);
    breaks("S2: the top block is in use", |stack| {
        (stack.entries[0].stamp, stack.buried) = (Stamp::free(Mark::IDLE), 1);
    });
}

#[test]
fn a_pool_reports_the_damage_to_its_placement_in_words() {
    extern crate std;
    let mut stack = TestStack::new(1024);
    stack.buried = 1;
    let pool: LockedPool<_, _> = LockedPool::new(stack, Window::new(0, 0));
    assert_eq!(
        std::format!("{}", pool.check().unwrap_err()),
        "broken invariant: S1: freed blocks are counted"
    );
}
