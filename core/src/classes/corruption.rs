//! The checks of size classes name each invariant that is broken on purpose here.

use super::{NONE, SizeClasses};
use crate::backend::Window;
use crate::internal::Bare;
use crate::placement::Place;
use crate::pool::Source;
use crate::reuse::Stamp;
use crate::{Corruption, Fixed, Mark, Request};

type TestClasses = SizeClasses<Fixed<16>>;

/// Damages a cache of one block.
#[track_caller]
fn breaks(rule: &'static str, damage: fn(&mut TestClasses)) {
    let supply = &mut Source::new(Window::new(0, 256), ());
    let mut classes = TestClasses::exact();
    let block = classes.take_slowly(&Request::new(256), 256, 0, supply, &mut ());
    classes.put(&block.unwrap(), Mark::IDLE, supply).unwrap();
    assert_eq!(classes.check_held(), Ok(256));
    damage(&mut classes);
    let expected = Corruption::unless(false, rule).unwrap_err();
    assert_eq!(
        Bare::new(classes, Window::new(0, 256)).check(),
        Err(expected)
    );
}

#[test]
fn damage_to_a_cache_is_found() {
    let own = "C1: lists hold their own";
    breaks(own, |cache| cache.entries[0].stamp = Stamp::FIRST);
    breaks(own, |cache| cache.entries[0].class += 1);
    let listed = "C1: cached blocks are in lists";
    breaks(listed, |cache| cache.entries[0].below = 0);
    breaks(listed, |cache| {
        cache.classes[cache.entries[0].class as usize].top = NONE
    });
    breaks("C2: classes can be found", |cache| {
        cache.entries[0].bytes = 512
    });
    breaks("C3: cached bytes are counted", |cache| {
        cache.cached_bytes += 1
    });
}
