//! What a script does with good handles.

use super::*;

const KEEP_ADDRESS: u64 = 8;

impl World {
    pub(super) fn step(&mut self, [action, a, b, c]: [u8; 4]) {
        let stream = self.streams[usize::from(action / 128)];
        match action % 32 {
            0..=3 => self.allocate(stream, a, b),
            4..=6 => self.allocate_spillable(stream, a, b),
            7..=9 => self.pin(stream, a, b, c),
            10..=13 => self.write(stream, a, b, c),
            14 => self.move_about(stream, a, b),
            15 => self.sleep_or_wake(a),
            16 => self.back_or_release(stream, a, b),
            17 if c < 96 => self.reallocate(stream, a, b),
            17 => self.convert(a, b),
            18 => self.reserve(stream, a, b),
            19 => self.order(stream, a, b),
            21 if c < 64 => self.announce(stream, a, b),
            20 | 21 => self.capture_or_launch(stream, a, b, c),
            22 => {
                self.caller
                    .calls_until_failure
                    .store(i64::from(a % 4), Relaxed);
                None
            }
            23..=25 => self.misuse(stream, a, b, c),
            26 | 27 => self.ask(stream, a, b),
            _ => {
                let index = usize::from(a).checked_rem(self.objects.len());
                index.map(|index| self.close(self.objects[index]))
            }
        };
    }

    /// The one object of a kind that makes others, made now if there is none.
    fn source(&mut self, kind: Kind, make: impl FnOnce(&mut Handle) -> i32) -> Option<Handle> {
        let source = self
            .pick(&[kind], 0)
            .or_else(|| self.make(kind, 0, &[], make));
        Some(source?.handle)
    }

    fn allocate(&mut self, stream: Handle, amount: u8, how: u8) -> Option<()> {
        let (len, device) = (size(MIB, amount), self.device);
        let memory = self.new_memory(len, None);
        let charged = [40, 0, 0, 0, self.budget as u64];
        match how % 6 {
            0 => {
                let create =
                    |out: &mut _| unsafe { stowmem_scratch_create(device, MIB / 4, null(), out) };
                let scratch = self.source(Kind::Scratch, create)?;
                self.make(Kind::Piece, memory, &[], |out| unsafe {
                    stowmem_scratch_alloc(scratch, stream, len, null(), out)
                })
            }
            1 => {
                self.contents[memory].is_sparse = true;
                self.contents[memory].is_unbacked = true;
                self.make(Kind::Sparse, memory, &[], |out| unsafe {
                    stowmem_sparse_alloc(stream, len, how.into(), null(), out)
                })
            }
            2 => {
                let timeout = if self.used_bytes() + len.next_multiple_of(256) <= BUDGET_BYTES {
                    REST
                } else {
                    1
                };
                self.make(Kind::Plain, memory, &[TIMED_OUT], |out| unsafe {
                    stowmem_buffer_alloc_waiting(stream, len, charged.as_ptr(), timeout, out)
                })
            }
            3 => {
                let mut address = 0;
                let status = unsafe { stowmem_stream_calloc(stream, len, 1, null(), &mut address) };
                self.served(status, &[]).then_some(())?;
                assert_eq!(unsafe { *((address + len - 1) as *const u8) }, 0);
                self.contents[memory].byte = Some(0);
                self.make(Kind::Plain, memory, &[], |out| unsafe {
                    stowmem_buffer_from_pointer(device, address, out)
                })
            }
            _ => self.make(Kind::Plain, memory, &[], |out| unsafe {
                stowmem_buffer_alloc(stream, len, null(), out)
            }),
        }
        .map(drop)
    }

    fn allocate_spillable(&mut self, stream: Handle, amount: u8, how: u8) -> Option<()> {
        let (len, is_zeroed) = (size(2 * MIB, amount), how % 2 == 1);
        if how.is_multiple_of(8) {
            let path = self.weights_path.as_ptr();
            let weights = self.source(Kind::Weights, |out| unsafe {
                stowmem_weights_open(path, out)
            })?;
            let offset = u64::from(amount);
            let memory = self.new_memory(WEIGHTS_BYTES - offset, Some(WEIGHT));
            self.contents[memory].first_byte = WEIGHT;
            let slice = |out: &mut _| unsafe {
                stowmem_spillable_from_weights(stream, weights, offset, REST, null(), out)
            };
            return self.make(Kind::Spillable, memory, &[], slice).map(drop);
        }
        let mut request = [32, u64::from(is_zeroed), 0, 0];
        if how >= 192 {
            (request[1], request[3]) = (request[1] | KEEP_ADDRESS, c"sleeper".as_ptr() as u64);
        }
        let memory = self.new_memory(len, is_zeroed.then_some(0));
        let alloc =
            |out: &mut _| unsafe { stowmem_spillable_alloc(stream, len, request.as_ptr(), out) };
        self.make(Kind::Spillable, memory, &[], alloc).map(drop)
    }

    pub(super) fn is_pinned(&self, spillable: Object) -> bool {
        self.has(Kind::ReadPin, spillable.memory) || self.has(Kind::WritePin, spillable.memory)
    }

    fn pin(&mut self, stream: Handle, first: u8, second: u8, how: u8) -> Option<()> {
        let set = [
            self.pick(&[Kind::Spillable], first)?,
            self.pick(&[Kind::Spillable], second)?,
        ];
        let (flags, count) = (u32::from(how % 4), if how < 192 { 1 } else { 2 });
        let (writes, mut pins) = (flags % 2 == 1, [null_mut(); 2]);
        let handles = set.map(|spillable| spillable.handle);
        let status = match count {
            1 => unsafe { stowmem_spillable_pin(handles[0], stream, flags, &mut pins[0]) },
            _ => unsafe {
                stowmem_spillable_pin_set(
                    handles.as_ptr(),
                    2,
                    writes.into(),
                    stream,
                    flags & 2,
                    pins.as_mut_ptr(),
                )
            },
        };
        let conflicts = set[..count]
            .iter()
            .any(|it| self.has(Kind::WritePin, it.memory))
            || writes && (self.is_pinned(set[0]) || count == 2 && handles[0] == handles[1]);
        let has_sparse = set[..count]
            .iter()
            .any(|it| self.contents[it.memory].is_sparse);
        let refusals = [
            if conflicts { PINNED } else { OK },
            if flags >= 2 { WOULD_BLOCK } else { OK },
            if has_sparse && (flags >= 2 || count == 2) {
                UNSUPPORTED
            } else {
                OK
            },
        ];
        if !self.served(status, &refusals) {
            assert_eq!(pins, [null_mut(); 2]);
            return None;
        }
        assert!(!conflicts);
        for index in 0..count {
            let kind = if writes && index == 0 {
                Kind::WritePin
            } else {
                Kind::ReadPin
            };
            let pin = self.keep(pins[index], kind, set[index].memory);
            self.check(pin, 0);
        }
        self.counts.add("pins", true);
        Some(())
    }

    /// Sets both ends of a buffer: by a fill, by uploads, or by copies of another's first byte.
    fn write(&mut self, stream: Handle, target: u8, source: u8, byte: u8) -> Option<()> {
        let (to, from) = (self.pick(BUFFERS, target)?, self.pick(BUFFERS, source)?);
        let Contents {
            len, is_unbacked, ..
        } = self.contents[to.memory];
        let copied = self.contents[from.memory]
            .byte
            .filter(|_| to.memory != from.memory);
        let ends = [0, len - 1].map(|offset| Range(to.handle, offset, 1));
        let (statuses, byte) = match (byte % 3, copied) {
            (0, Some(byte)) => (
                ends.map(|end| unsafe {
                    stowmem_stream_copy(stream, end, Range(from.handle, 0, 1))
                }),
                byte,
            ),
            (1, _) if byte >= 128 => (
                ends.map(|end| unsafe { stowmem_stream_queue_upload(stream, end, &byte) }),
                byte,
            ),
            (1, _) => (
                ends.map(|end| unsafe { stowmem_stream_upload(stream, end, &byte) }),
                byte,
            ),
            _ => (
                [unsafe { stowmem_stream_fill(stream, Range(to.handle, 0, REST), byte) }; 2],
                byte,
            ),
        };
        let expected = match to.kind {
            Kind::ReadPin => PINNED,
            _ if is_unbacked => INVALID_ARGUMENT,
            _ => OK,
        };
        assert_eq!(statuses, [expected; 2]);
        (expected == OK).then(|| self.contents[to.memory].byte = Some(byte))
    }

    fn move_about(&mut self, stream: Handle, which: u8, how: u8) -> Option<()> {
        let spillable = self.pick(&[Kind::Spillable], which)?;
        let (handle, number) = (spillable.handle, u32::from(how / 8 % 3));
        let is_pinned = self.is_pinned(spillable);
        // The backend in C has no host tier.
        let refusals = [if is_pinned { PINNED } else { OK }, self.is_custom.into()];
        let pending = match how % 5 {
            0 => {
                expect(unsafe { stowmem_spillable_discard(handle) }, &refusals[..1]);
                let contents = &mut self.contents[spillable.memory];
                return (!is_pinned && !contents.is_unbacked)
                    .then(|| contents.byte = Some(contents.first_byte));
            }
            1 => {
                expect(unsafe { stowmem_spillable_hint(handle, number) }, &[OK]);
                return Some(());
            }
            2 => {
                return self
                    .served(
                        unsafe { stowmem_spillable_move_to(handle, number + 1) },
                        &refusals,
                    )
                    .then_some(());
            }
            3 => self.make(Kind::Pending, 0, &refusals, |out| unsafe {
                stowmem_spillable_prefetch(handle, stream, out)
            }),
            _ => self.make(Kind::Pending, 0, &refusals, |out| unsafe {
                stowmem_spillable_start_move_to(handle, number + 1, out)
            }),
        }?;
        self.served(
            unsafe { stowmem_pending_wait(pending.handle, REST) },
            &refusals,
        )
        .then_some(())
    }

    fn sleep_or_wake(&mut self, how: u8) -> Option<()> {
        let mut slept_bytes = 0;
        let status = match how % 2 {
            0 => unsafe {
                stowmem_device_sleep(self.device, c"sleeper".as_ptr(), 0, &mut slept_bytes)
            },
            _ => unsafe { stowmem_device_wake(self.device, c"sleeper".as_ptr()) },
        };
        self.counts.add("sleeps", slept_bytes > 0);
        self.served(status, &[PINNED]).then_some(())
    }

    fn back_or_release(&mut self, stream: Handle, which: u8, how: u8) -> Option<()> {
        let sparse = self
            .pick(&[Kind::Sparse, Kind::WritePin], which)
            .filter(|it| self.contents[it.memory].is_sparse)?;
        let (all, releases) = (Range(sparse.handle, 0, REST), how.is_multiple_of(4));
        if releases {
            expect(unsafe { stowmem_sparse_release(stream, all) }, &[OK]);
            self.contents[sparse.memory].byte = None;
        } else {
            self.served(unsafe { stowmem_sparse_back(stream, all) }, &[])
                .then_some(())?;
        }
        self.contents[sparse.memory].is_unbacked = releases;
        Some(())
    }

    /// A graph's target is left alone, since the graph has its address.
    fn reallocate(&mut self, stream: Handle, which: u8, amount: u8) -> Option<()> {
        let buffer = (self.pick(BUFFERS, which)).filter(|it| !self.has(Kind::Graph, it.memory))?;
        let len = size(MIB, amount);
        let status = unsafe { stowmem_buffer_realloc(buffer.handle, stream, len, null()) };
        if buffer.kind != Kind::Plain {
            expect(status, &[INVALID_ARGUMENT]);
            return None;
        }
        self.served(status, &[]).then_some(())?;
        let contents = &mut self.contents[buffer.memory];
        contents.len = len;
        let (last, byte) = (Range(buffer.handle, len - 1, 1), contents.byte?);
        if len > 1 {
            expect(unsafe { stowmem_stream_fill(stream, last, byte) }, &[OK]);
        }
        Some(())
    }

    /// Turns a buffer into a spillable one, or into a pointer and back.
    fn convert(&mut self, which: u8, how: u8) -> Option<()> {
        let (buffer, device) = (self.pick(BUFFERS, which)?, self.device);
        let (mut address, mut len, mut spillable) = (0, 0, null_mut());
        let status = match how % 2 {
            0 => unsafe { stowmem_spillable_from_buffer(buffer.handle, &mut spillable) },
            _ => unsafe { stowmem_buffer_into_pointer(buffer.handle, &mut address) },
        };
        let is_sparse_to_spill = buffer.kind == Kind::Sparse && how.is_multiple_of(2);
        if buffer.kind != Kind::Plain && !is_sparse_to_spill {
            expect(status, &[INVALID_ARGUMENT]);
            return None;
        }
        expect(status, &[OK]);
        self.counts
            .add("spillable sparse buffers", is_sparse_to_spill);
        self.forget(buffer);
        if !spillable.is_null() {
            self.keep(spillable, Kind::Spillable, buffer.memory);
            return Some(());
        }
        expect(
            unsafe { stowmem_get_size(device, address, &mut len) },
            &[OK],
        );
        assert_eq!(len, self.contents[buffer.memory].len);
        let back = open(|out| unsafe { stowmem_buffer_from_pointer(device, address, out) });
        self.keep(back, Kind::Plain, buffer.memory);
        Some(())
    }

    fn reserve(&mut self, stream: Handle, amount: u8, how: u8) -> Option<()> {
        let (bytes, budget) = (size(BUDGET_BYTES, amount), self.budget);
        let create = |out: &mut _| unsafe {
            stowmem_reservation_create(budget, bytes, u64::from(how / 128), out)
        };
        let reservation = self.make(Kind::Reservation, 0, &[TIMED_OUT], create)?;
        let resized =
            unsafe { stowmem_reservation_resize(reservation.handle, size(BUDGET_BYTES, how)) };
        self.served(resized, &[]);
        if how.is_multiple_of(2) {
            let attach = || unsafe { stowmem_reservation_attach(reservation.handle, stream, 0) };
            expect(attach(), &[OK]);
            expect(attach(), &[INVALID_ARGUMENT]);
            self.allocate(stream, how, 4);
            self.close(reservation);
        }
        Some(())
    }

    fn order(&mut self, stream: Handle, kind: u8, which: u8) -> Option<()> {
        let device = self.device;
        let event = self.source(Kind::Event, |out| unsafe {
            stowmem_event_create(device, u32::from(kind % 3), out)
        })?;
        expect(unsafe { stowmem_event_record(event, stream) }, &[OK]);
        expect(
            unsafe { stowmem_stream_wait_event(self.streams[0], event) },
            &[OK],
        );
        let buffer = self.pick(BUFFERS, which)?;
        expect(
            unsafe { stowmem_buffer_record_use(buffer.handle, stream) },
            &[OK],
        );
        Some(())
    }

    fn graph_pool(&mut self) -> Option<Handle> {
        let device = self.device;
        self.source(Kind::GraphPool, |out| unsafe {
            stowmem_graph_pool_create(device, [32, 0, 0, c"sleeper".as_ptr() as u64].as_ptr(), out)
        })
    }

    /// The capture takes a temporary and queues no work. It is ended, or closed while it is open.
    fn announce(&mut self, stream: Handle, amount: u8, how: u8) -> Option<()> {
        let (pool, mut temporary) = (self.graph_pool()?, null_mut());
        let announce = |out: &mut _| unsafe { stowmem_capture_announce(pool, stream, out) };
        let capture = self.make(Kind::Announced, 0, &[], announce)?;
        expect(announce(&mut null_mut()), &[CAPTURING]);
        expect(unsafe { stowmem_stream_synchronize(stream) }, &[CAPTURING]);
        let status =
            unsafe { stowmem_buffer_alloc(stream, size(MIB, amount), null(), &mut temporary) };
        self.served(status, &[WOULD_BLOCK]);
        expect(unsafe { stowmem_buffer_close(temporary) }, &[OK]);
        match how % 4 {
            0 => self.close(capture),
            _ => expect(unsafe { stowmem_capture_end(capture.handle) }, &[OK]),
        }
        self.counts.add("announced captures", true);
        Some(())
    }

    fn capture_or_launch(&mut self, stream: Handle, which: u8, how: u8, byte: u8) -> Option<()> {
        if let Some(graph) = self
            .pick(&[Kind::Graph], which)
            .filter(|_| how.is_multiple_of(2))
        {
            let is_target = |it: &&Object| (it.kind, it.memory) == (Kind::Plain, graph.memory);
            let target = self
                .objects
                .iter()
                .find(is_target)
                .map(|it| Range(it.handle, 0, REST));
            let writes = target.as_slice();
            let status = unsafe {
                stowmem_graph_launch(
                    graph.handle,
                    stream,
                    null(),
                    0,
                    writes.as_ptr(),
                    writes.len(),
                )
            };
            // A pool that is asleep needs room to wake.
            let refusal = if target.is_some() {
                OK
            } else {
                INVALID_ARGUMENT
            };
            self.served(status, &[refusal]).then_some(())?;
            assert!(target.is_some());
            self.counts.add("launches", true);
            self.contents[graph.memory].byte = Some(graph.byte);
            return Some(());
        }
        let (target, pool) = (self.pick(&[Kind::Plain], which)?, self.graph_pool()?);
        let (len, status) = (
            self.contents[target.memory].len,
            if how < 224 { OK } else { -9 },
        );
        let mut work = Capture {
            target: target.handle,
            len,
            byte,
            status,
        };
        let capture =
            |out: &mut _| unsafe { stowmem_graph_capture(pool, captured_work, &mut work, out) };
        self.make(Kind::Graph, target.memory, &[WOULD_BLOCK, status], capture)?;
        assert_eq!(status, OK);
        self.objects.last_mut().map(|graph| graph.byte = byte)
    }
}
