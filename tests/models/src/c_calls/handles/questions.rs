//! The calls that read figures, wait or lend a handle. Each answer is held against the model.

use super::*;

impl World {
    pub(super) fn ask(&mut self, stream: Handle, question: u8, which: u8) -> Option<()> {
        match question % 8 {
            0..=2 => self.ask_an_object(stream, which)?,
            3 => self.ask_the_device(which),
            4 => self.run_a_task(stream),
            5 => self.borrow_handles(stream, which),
            6 if question > 250 => Self::check_a_backend(which),
            _ => self.ask_for_what_it_lacks(stream, which),
        }
        self.counts.add("questions", true);
        Some(())
    }

    fn ask_an_object(&self, stream: Handle, which: u8) -> Option<()> {
        let object = self.objects[usize::from(which).checked_rem(self.objects.len())?];
        let (handle, contents) = (object.handle, self.contents[object.memory]);
        match object.kind {
            Kind::Spillable => {
                let [_, _, len, tier] =
                    figures(|out| unsafe { stowmem_spillable_get_info(handle, out) });
                assert_eq!(len, contents.len);
                assert!(tier == 1 || tier <= 3 && !self.is_pinned(object));
            }
            Kind::Weights => assert_eq!(
                answer(|out| unsafe { stowmem_weights_get_size(handle, out) }),
                WEIGHTS_BYTES
            ),
            Kind::Scratch => {
                let [_, capacity, left] =
                    figures(|out| unsafe { stowmem_scratch_get_stats(handle, out) });
                assert!(capacity == MIB / 4 && left <= capacity);
            }
            Kind::Event => unsafe {
                expect(stowmem_event_synchronize(handle), &[OK]);
                assert_eq!(answer(|out| stowmem_event_is_finished(handle, out)), 1);
                assert_eq!(
                    answer(|out| stowmem_event_get_raw(handle, out)) == 0,
                    self.is_custom
                );
                let mut nanoseconds = 0;
                let status = stowmem_event_get_elapsed(handle, handle, &mut nanoseconds);
                expect(status, &[OK, INVALID_ARGUMENT, UNSUPPORTED]);
                assert_eq!(nanoseconds, 0);
            },
            Kind::GraphPool => assert!(
                answer(|out| unsafe { stowmem_graph_pool_get_held(handle, out) }) <= LIMIT / 2
            ),
            Kind::Graph => assert_ne!(
                answer(|out| unsafe { stowmem_graph_get_raw(handle, out) }),
                0
            ),
            Kind::Announced => expect(unsafe { stowmem_capture_end(handle) }, &[OK]),
            Kind::Pending | Kind::Reservation => return None,
            _ if contents.is_unbacked => return None,
            kind => unsafe {
                let [_, address] = figures(|out| stowmem_buffer_get_info(handle, out));
                let (all, mut pointer) = (Range(handle, 0, REST), 0);
                assert_eq!(
                    answer(|out| stowmem_stream_reads(stream, all, out)),
                    address
                );
                let is_writable = kind != Kind::ReadPin;
                expect(
                    stowmem_host_writes(all, &mut pointer),
                    &[if is_writable { OK } else { PINNED }],
                );
                assert_eq!(pointer, if is_writable { address } else { 0 });
            },
        }
        Some(())
    }

    fn ask_the_device(&self, capacity: u8) {
        let (device, capacity) = (self.device, u64::from(capacity % 3));
        let mut tags = vec![[80u64; 10]; capacity as usize];
        unsafe {
            expect(
                stowmem_device_trim_idle(device, capacity * MIB, null_mut()),
                &[OK],
            );
            expect(stowmem_device_reset_peaks(device), &[OK]);
            expect(stowmem_device_set_limit(device, LIMIT / 2), &[OK]);
            expect(stowmem_device_check_recording(device), &[OK]);
            let count = answer(|out| {
                stowmem_device_get_tags(device, tags.as_mut_ptr().cast(), capacity, out)
            });
            tags.truncate(count as usize);
            assert!(tags.is_sorted_by_key(|tag| tag[1].to_ne_bytes()));
            assert!(
                tags.iter()
                    .all(|tag| tag[0] == 80 && tag[1] != 80 && tag[8] <= tag[9])
            );
            assert_ne!(stowmem_version(), 0);
        }
    }

    /// The task calls back in. The other stream is made to wait for it, and then found to have.
    fn run_a_task(&self, stream: Handle) {
        extern "C" fn task(caller: &Caller) {
            caller.try_to_close_the_stream();
        }
        let (before, other) = (self.caller.refused_calls.load(Relaxed), self.streams[0]);
        unsafe {
            expect(stowmem_stream_run(stream, task, &self.caller), &[OK]);
            expect(stowmem_stream_wait_stream(other, stream), &[OK]);
            expect(stowmem_stream_synchronize(other), &[OK]);
            assert!(self.caller.refused_calls.load(Relaxed) > before);
            expect(stowmem_device_synchronize(self.device), &[OK]);
            assert_eq!(answer(|out| stowmem_stream_is_idle(stream, out)), 1);
        }
    }

    fn borrow_handles(&self, stream: Handle, tier: u8) {
        let (device, tier) = (self.device, u32::from(tier % 5));
        let [mut budget, mut pinned, mut adopted] = [null_mut(); 3];
        let unless_custom = [if self.is_custom { UNSUPPORTED } else { OK }];
        unsafe {
            let status = stowmem_device_tier_budget(device, self.budget, tier, &mut budget);
            expect(
                status,
                &[if matches!(tier, 2 | 3) {
                    OK
                } else {
                    INVALID_ARGUMENT
                }],
            );
            expect(stowmem_budget_close(budget), &[OK]);
            expect(
                stowmem_device_open_host_memory(device, &mut pinned),
                &unless_custom,
            );
            expect(stowmem_device_close(pinned), &[OK]);
            expect(
                stowmem_stream_adopt(device, raw(stream), &mut adopted),
                &unless_custom,
            );
            expect(stowmem_stream_close(adopted), &[OK]);
            let notice = open(|out| stowmem_device_announce_capture(device, out));
            expect(stowmem_capture_close(notice), &[BAD_HANDLE]);
            expect(stowmem_capture_notice_close(notice), &[OK]);
            expect(stowmem_capture_notice_close(notice), &[BAD_HANDLE]);
        }
    }

    fn check_a_backend(capacity: u8) {
        let (caller, mut report) = (Caller::default(), vec![1; capacity.into()]);
        let status = unsafe {
            stowmem_backend_check(caller.backend().as_ptr(), report.as_mut_ptr(), report.len())
        };
        expect(status, &[OK]);
        assert!(
            report.last().is_none_or(|&last| last == 0) && caller.held_bytes.load(Relaxed) == 0
        );
    }

    fn ask_for_what_it_lacks(&self, stream: Handle, which: u8) {
        let (device, mut words) = (self.device, [8]);
        let status = unsafe {
            match which % 9 {
                0 => stowmem_device_add_peer(device, which.into()),
                1 => stowmem_device_write_recording(device, self.weights_path.as_ptr()),
                2 => stowmem_vulkan_get_handles(device, words.as_mut_ptr()),
                3 => stowmem_vulkan_locate(device, which.into(), words.as_mut_ptr()),
                4 => stowmem_vulkan_record(stream, null(), null()),
                5 => stowmem_vulkan_signal(stream, &mut null_mut(), &mut 0),
                7 => stowmem_vulkan_alloc_for(stream, stream, null_mut(), null(), &mut null_mut()),
                6 => stowmem_vulkan_wait(stream, stream, 1),
                _ => stowmem_vulkan_with_queues(device, null(), null()),
            }
        };
        expect(status, &[UNSUPPORTED]);
    }
}

fn answer<T: Default>(ask: impl FnOnce(&mut T) -> i32) -> T {
    let mut answer = T::default();
    expect(ask(&mut answer), &[OK]);
    answer
}
