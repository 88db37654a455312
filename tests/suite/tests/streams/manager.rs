//! The list of streams, threads, and statistics.

use crate::{on_sim, streams_of};
use stowmem::core::BlockState;
use stowmem::core::backend::Streams;
use stowmem::sim::Sim;
use stowmem::{Device, Error, KIB, MIB, Request};

#[test]
fn streams_are_listed_and_found_by_an_id_that_is_never_reused() {
    on_sim(MIB, |sim, device, a, b| {
        let urgent = device.new_stream_with_priority(-1).unwrap();
        assert_eq!((urgent.priority(), a.priority()), (-1, 0));
        let raw = sim.create_stream(0).unwrap();
        let borrowed = unsafe { device.borrow_stream(raw) }.unwrap();
        let gone = b.id();
        drop(b);
        let [c] = streams_of(device);
        let expected = [device.default_stream(), &a, &urgent, &c];
        assert_eq!(device.streams().iter().collect::<Vec<_>>(), expected);
        assert_eq!(device.stream(c.id()), Some(c));
        assert_eq!(
            (device.stream(gone), device.stream(borrowed.id())),
            (None, None)
        );
        unsafe { sim.destroy_stream(raw) }.unwrap();
    });
}

#[test]
fn the_current_stream_is_per_thread_and_per_device() {
    on_sim(MIB, |_, device, a, _| {
        let other = Device::new(Sim::new()).unwrap();
        a.make_current();
        assert_eq!(device.current_stream(), a);
        assert_eq!(&other.current_stream(), other.default_stream());
        let elsewhere = std::thread::scope(|it| it.spawn(|| device.current_stream()).join());
        assert_eq!(&elsewhere.unwrap(), device.default_stream());
        drop(a);
        assert_eq!(&device.current_stream(), device.default_stream());
    });
}

#[test]
fn a_wait_for_all_but_the_default_stream_covers_dropped_ones() {
    on_sim(MIB, |sim, device, a, b| {
        for stream in [device.default_stream(), &a, &b] {
            sim.work(stream.raw(), 0, 0);
        }
        drop(b);
        device.synchronize_non_default().unwrap();
        assert_eq!(
            (sim.pending(), device.default_stream().is_idle()),
            (1, Ok(false))
        );
        device.synchronize().unwrap();
        assert_eq!(sim.pending(), 0);
    });
}

#[test]
fn neither_an_ended_thread_nor_an_idle_stream_strands_memory() {
    on_sim(128 * MIB, |sim, device, a, b| {
        let churn = || {
            for stream in [a.clone(), device.new_stream().unwrap()] {
                stream.make_current();
                let buffers = [(); 12].map(|()| stream.alloc(128 * KIB).unwrap());
                (buffers.iter()).for_each(|it| sim.work(stream.raw(), it.address(), it.len()));
            }
        };
        std::thread::scope(|scope| scope.spawn(churn).join().unwrap());
        assert_eq!(
            device.stats().cached_bytes,
            12 * 128 * KIB,
            "only a's cache is left"
        );
        let all = b.alloc(128 * MIB).unwrap();
        sim.work(b.raw(), all.address(), all.len());
    });
}

#[test]
fn each_peak_is_its_own_and_can_be_reset() {
    on_sim(64 * MIB, |_, device, a, _| {
        drop(a.alloc(10 * MIB).unwrap());
        let _kept = a.alloc(Request::new(4 * MIB).long_lived()).unwrap();
        assert_eq!(device.stats().peak_handed_out_bytes, 10 * MIB);
        device.trim(0).unwrap();
        device.reset_peaks();
        let stats = device.stats();
        assert_eq!(
            (stats.peak_handed_out_bytes, stats.peak_held_bytes),
            (4 * MIB, 4 * MIB)
        );
        assert!(stats.given_back_bytes >= 6 * MIB);
    });
}

#[test]
fn scopes_count_small_buffers_too_and_end_in_any_order() {
    for size in [10 * MIB, KIB] {
        on_sim(256 * MIB, |_, device, a, _| {
            drop(a.alloc(size).unwrap());
            let outer = device.begin_scope();
            let ten = || (0..10).map(|_| a.alloc(size).unwrap());
            let mut buffers: Vec<_> = ten().collect();
            buffers.truncate(5);
            let inner = device.begin_scope();
            buffers.extend(ten());
            drop(buffers);
            let stats = outer.stats();
            let (bytes, count) = (stats.handed_out_bytes, stats.buffers);
            assert_eq!(
                (bytes.current, bytes.peak, bytes.total),
                (0, 15 * size, 20 * size)
            );
            assert_eq!((count.peak, count.total), (15, 20));
            drop(outer);
            assert_eq!(inner.stats().buffers.total, 10);
            drop(inner);
            drop(a.alloc(KIB).unwrap());
            assert_eq!(device.stats().cached_bytes, KIB);
        });
    }
}

#[test]
fn leaks_are_the_buffers_that_were_not_freed() {
    on_sim(8 * MIB, |sim, device, a, b| {
        let lost = a.alloc(Request::new(1000).tag("lost")).unwrap().into_raw();
        drop(a.alloc(KIB).unwrap());
        let shared = a.alloc(MIB).unwrap();
        sim.work(a.raw(), 0, 0);
        sim.read_only_work(b.raw(), b.reads(&shared).unwrap(), MIB);
        drop(shared);
        let leaks = device.leaks();
        let [leak] = leaks[..] else {
            panic!("{leaks:?}")
        };
        assert!(matches!(
            leak.state,
            BlockState::Live {
                requested_bytes: 1000,
                ..
            }
        ));
        assert!(leak.to_string().contains("lost"));
        unsafe { a.free_raw(lost, 1000) }.unwrap();
        let again = unsafe { a.free_raw(lost, 1000) };
        assert_eq!(again, Err(Error::UnknownAddress { address: lost }));
    });
}

#[test]
fn a_limit_that_no_page_fits_is_refused_at_once() {
    let build = |limit: u64| {
        stowmem::Device::builder(stowmem::sim::Sim::new())
            .limit(limit)
            .build()
    };
    let page_size = build(0).unwrap().page_size().unwrap();
    assert!(
        matches!(build(page_size - 1), Err(Error::InvalidArgument(why)) if why.contains("pages"))
    );
    assert!(build(page_size).unwrap().default_stream().alloc(1).is_ok());
}
