//! Null, stale, foreign and made-up handles, and ranges out of bounds. None changes anything.

use super::*;

impl World {
    pub(super) fn misuse(&mut self, stream: Handle, call: u8, how: u8, which: u8) -> Option<()> {
        let figures_now = |world: &Self| -> [_; 3] {
            let of_tier = |tier| {
                figures::<3>(|out| unsafe {
                    stowmem_device_get_tier_stats(world.device, tier, out)
                })
            };
            [1, 2, 3].map(of_tier)
        };
        let before = figures_now(self);
        match how % 8 {
            0 => self.on_another_device(call, which),
            1 => self.out_of_bounds(stream, call, which),
            _ => self.with_a_bad_handle(stream, call, how, which),
        }?;
        if !self.may_be_moving {
            assert_eq!(figures_now(self), before);
        }
        self.counts.add("bad handles and ranges", true);
        Some(())
    }

    fn with_a_bad_handle(&self, stream: Handle, call: u8, how: u8, which: u8) -> Option<()> {
        use Kind::*;
        let kinds = [
            Plain,
            Spillable,
            Weights,
            Pending,
            Scratch,
            Event,
            Reservation,
            GraphPool,
            Graph,
            Announced,
        ];
        let kind = kinds[usize::from(call) % kinds.len()];
        let is_of_kind = |object: &Object| {
            object.kind == kind || kind == Plain && BUFFERS.contains(&object.kind)
        };
        let nth = |len: usize| usize::from(which).checked_rem(len);
        let bad = match how % 8 {
            2 => null_mut(),
            3 => [
                stream,
                self.device,
                which as Handle,
                !usize::from(which) as Handle,
            ][usize::from(how / 64)],
            4 | 5 => {
                Some(self.objects[nth(self.objects.len())?])
                    .filter(|it| !is_of_kind(it))?
                    .handle
            }
            _ => self.closed[nth(self.closed.len())?],
        };
        let (mut out, range, variant) = (null_mut(), Range(bad, 0, 1), call / 64);
        let mut work = Capture {
            target: bad,
            len: 1,
            byte: 0,
            status: OK,
        };
        let status = unsafe {
            match (kind, variant) {
                (Plain, 0) => stowmem_stream_fill(stream, range, 0),
                (Plain, 1) => stowmem_stream_copy(
                    stream,
                    range,
                    Range(self.pick(BUFFERS, which)?.handle, 0, 1),
                ),
                (Plain, 2) if how >= 128 => stowmem_buffer_realloc(bad, stream, 1, null()),
                (Plain, 2) => stowmem_sparse_back(stream, range),
                (Plain, _) => stowmem_spillable_from_buffer(bad, &mut out),
                (Spillable, 0) => stowmem_spillable_pin(bad, stream, 1, &mut out),
                (Spillable, 1) => stowmem_spillable_prefetch(bad, stream, &mut out),
                (Spillable, 2) => stowmem_spillable_discard(bad),
                (Spillable, _) => {
                    let good = self.pick(&[Spillable], which);
                    let set = [
                        good.filter(|it| !self.contents[it.memory].is_sparse)?
                            .handle,
                        bad,
                    ];
                    stowmem_spillable_pin_set(set.as_ptr(), 2, 1, stream, 0, [out; 2].as_mut_ptr())
                }
                (Weights, 0) => stowmem_weights_get_size(bad, &mut 0),
                (Weights, _) => stowmem_spillable_from_weights(stream, bad, 0, 1, null(), &mut out),
                (Pending, _) => stowmem_pending_wait(bad, REST),
                (Scratch, 0) => stowmem_scratch_get_stats(bad, [8].as_mut_ptr()),
                (Scratch, _) => stowmem_scratch_alloc(bad, stream, 1, null(), &mut out),
                (Event, 0) => stowmem_event_record(bad, stream),
                (Event, 1) => stowmem_event_get_elapsed(bad, bad, &mut 0),
                (Event, _) => stowmem_stream_wait_event(stream, bad),
                (Reservation, 0) => stowmem_reservation_resize(bad, 0),
                (Reservation, _) => stowmem_reservation_attach(bad, stream, 0),
                (Announced, _) => stowmem_capture_end(bad),
                (GraphPool, 0) => stowmem_capture_announce(bad, stream, &mut out),
                (GraphPool, _) => stowmem_graph_capture(bad, captured_work, &mut work, &mut out),
                _ => stowmem_graph_launch(bad, stream, null(), 0, null(), 0),
            }
        };
        let [on_use, on_close] = if bad.is_null() {
            [INVALID_ARGUMENT, OK]
        } else {
            [BAD_HANDLE; 2]
        };
        expect(status, &[on_use]);
        expect(unsafe { kind.close()(bad) }, &[on_close]);
        assert!(out.is_null());
        Some(())
    }

    fn on_another_device(&self, call: u8, which: u8) -> Option<()> {
        use Kind::*;
        let object = self.pick(
            &[Plain, Piece, Sparse, Spillable, Scratch, Event, Graph],
            which,
        )?;
        let (handle, stream, mut out) = (object.handle, self.foreign_stream, null_mut());
        let status = unsafe {
            match object.kind {
                Sparse => stowmem_sparse_back(stream, Range(handle, 0, REST)),
                Spillable if call.is_multiple_of(2) => {
                    stowmem_spillable_pin(handle, stream, 0, &mut out)
                }
                Spillable => stowmem_spillable_prefetch(handle, stream, &mut out),
                Scratch => stowmem_scratch_alloc(handle, stream, 1, null(), &mut out),
                Event => stowmem_event_record(handle, stream),
                Graph => stowmem_graph_launch(handle, stream, null(), 0, null(), 0),
                _ => stowmem_stream_fill(stream, Range(handle, 0, REST), call),
            }
        };
        expect(status, &[BAD_HANDLE]);
        Some(())
    }

    fn out_of_bounds(&self, stream: Handle, how: u8, which: u8) -> Option<()> {
        let buffer = self.pick(
            &[Kind::Plain, Kind::Piece, Kind::Sparse, Kind::WritePin],
            which,
        )?;
        let len = self.contents[buffer.memory].len;
        let bounds = [
            (len, 1),
            (0, len + 1),
            (len + 1, REST),
            (REST, 2),
            (2, REST - 1),
            (REST, REST),
        ];
        let (offset, bytes) = bounds[usize::from(how) % bounds.len()];
        let range = Range(buffer.handle, offset, bytes);
        let status = match how / 64 {
            0 => unsafe { stowmem_stream_fill(stream, range, 0) },
            1 => unsafe { stowmem_stream_copy(stream, range, range) },
            2 => unsafe { stowmem_stream_download(stream, &mut 0, range) },
            _ => unsafe { stowmem_stream_writes(stream, range, &mut 0) },
        };
        expect(status, &[INVALID_ARGUMENT]);
        Some(())
    }
}
