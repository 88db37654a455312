//! Groups, partial frees and resizing in place.

use crate::{ends, on_sim};
use stowmem::{Budget, Error, KIB, MIB, Request};

#[test]
fn a_group_is_adjacent_aligned_charged_and_freed_piece_by_piece() {
    on_sim(8 * MIB, |_, device, a, _| {
        let budget = Budget::new("group", 4 * MIB).unwrap();
        let like = Request::new(0).align(512).tag("g").budget(&budget).zeroed();
        let mut group = a.alloc_group(&[100, 600, MIB], like).unwrap();
        let base = group[0].address();
        let places: Vec<_> = group
            .iter()
            .map(|it| (it.address() - base, it.len()))
            .collect();
        assert_eq!(
            (base % 512, places),
            (0, vec![(0, 100), (512, 600), (1536, MIB)])
        );
        assert_eq!(
            (budget.used_bytes(), ends(&a, &group[2])),
            (KIB + MIB, [0; 2])
        );
        group.remove(1);
        assert_eq!(budget.used_bytes(), 256 + MIB);
        assert_eq!(device.tags()[0].handed_out_bytes.current, 256 + MIB);

        let refusal = |lens: &[u64]| a.alloc_group(lens, like).unwrap_err();
        assert_eq!(
            (refusal(&[]), refusal(&[1, 0])),
            (Error::ZeroSize, Error::ZeroSize)
        );
        assert!(matches!(refusal(&[1 << 63; 2]), Error::SizeOverflow { .. }));
        assert!(matches!(refusal(&[2 * MIB; 2]), Error::OverLimit { .. }));
        assert_eq!(
            (budget.used_bytes(), device.stats().buffers),
            (256 + MIB, 2)
        );
    });
}

#[test]
fn a_partial_free_checks_first_keeps_contents_and_outlives_other_streams() {
    on_sim(4 * MIB, |sim, _, a, b| {
        let mut whole = a.alloc(4 * MIB).unwrap();
        a.fill(&mut whole, 3).unwrap();
        for bad in [
            [0..256, 0..512],
            [0..256, 300..400],
            [0..256, MIB..5 * MIB],
            [0..1, 256..256],
        ] {
            whole = a.keep(whole, &bad).unwrap_err().value;
        }
        let base = b.reads(&whole).unwrap();
        sim.read_only_work(b.raw(), base, 4 * MIB);
        let kept = a.keep(whole, &[256..300, 3 * MIB..4 * MIB]).unwrap();
        assert_eq!(
            [kept[0].address(), kept[1].address()],
            [base + 256, base + 3 * MIB]
        );
        let mut between = a.alloc(2 * MIB).unwrap();
        a.fill(&mut between, 4).unwrap();
        assert_eq!([ends(&b, &kept[0]), ends(&b, &kept[1])], [[3; 2]; 2]);
    });
}

#[test]
fn a_resize_keeps_the_address_and_moves_the_charge() {
    on_sim(16 * MIB, |_, device, a, b| {
        let budget = Budget::new("b", 6 * MIB).unwrap();
        let whole = a.alloc(Request::new(2 * MIB).budget(&budget)).unwrap();
        let (address, mut buffer) = (whole.address(), whole);
        a.fill(&mut buffer, 5).unwrap();
        for len in [5 * MIB, MIB + 1] {
            b.resize(&mut buffer, len).unwrap();
            assert_eq!((buffer.address(), buffer.len()), (address, len));
            assert_eq!(budget.used_bytes(), len.next_multiple_of(256));
        }
        assert!(matches!(
            a.resize(&mut buffer, 7 * MIB),
            Err(Error::OverLimit { .. })
        ));
        assert_eq!(a.resize(&mut buffer, 0), Err(Error::ZeroSize));
        assert_eq!(
            (ends(&a, &buffer), device.stats().requested_bytes),
            ([5; 2], MIB + 1)
        );

        let like = Request::new(0).budget(&budget);
        let mut pair = a.alloc_group(&[KIB, KIB], like).unwrap();
        let used = budget.used_bytes();
        assert!(matches!(
            a.resize(&mut pair[0], 2 * KIB),
            Err(Error::NoRoomToGrow { .. })
        ));
        assert_eq!(budget.used_bytes(), used);
    });
}
