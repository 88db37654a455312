//! Work of the user's own, on the handles behind buffers.

use ash::vk;
use stowmem::{Backend, Buffer, Device, Error, MIB, RawStream, Stream};
use stowmem_vulkan::{Use, Vulkan};
use stowmem_vulkan_tests::{on_device, run};

pub fn bytes(stream: &Stream, buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len() as usize];
    stream.download(&mut bytes, buffer).unwrap();
    bytes
}

#[test]
fn a_place_names_the_buffers_own_bytes() {
    for pages in [false, true] {
        run(pages, |vulkan| {
            let device = Device::new(vulkan.clone()).unwrap();
            let [writer, reader] = [(); 2].map(|()| device.new_stream().unwrap());
            let mut buffers = [(); 2].map(|()| writer.alloc(1024).unwrap());
            let places = buffers
                .each_ref()
                .map(|it| vulkan.locate(it.address()).unwrap());
            let [first, second] = places;
            assert!(first.buffer == second.buffer && first.memory == second.memory);
            let apart = second.offset.wrapping_sub(first.offset);
            assert_eq!(
                second.memory_offset.wrapping_sub(first.memory_offset),
                apart
            );
            assert_eq!(
                second.device_address,
                first.device_address.map(|it| it.wrapping_add(apart))
            );
            assert_eq!(
                first.device_address.is_some(),
                vulkan.handles().has_device_addresses
            );

            for (byte, buffer) in (1..).zip(&mut buffers) {
                let place = vulkan.locate(writer.writes(buffer).unwrap()).unwrap();
                let (device, word) = (&vulkan.handles().device, u32::from_ne_bytes([byte; 4]));
                // SAFETY: the range is the buffer's, which outlives the stream's work.
                unsafe {
                    vulkan.record(writer.raw(), |commands| {
                        device.cmd_fill_buffer(commands, place.buffer, place.offset, 1024, word)
                    })
                }
                .unwrap();
            }
            assert_eq!(
                buffers.each_ref().map(|it| bytes(&reader, it)),
                [[1; 1024], [2; 1024]]
            );
            for foreign in [0, u64::MAX, buffers[0].address() + (1 << 40)] {
                assert!(matches!(
                    vulkan.locate(foreign),
                    Err(Error::InvalidArgument(_))
                ));
            }
        });
    }
}

#[test]
fn data_goes_up_and_comes_down_through_memory_of_each_use() {
    run(true, |vulkan| {
        let stream = |purpose| {
            Device::new(vulkan.for_use(purpose))
                .unwrap()
                .new_stream()
                .unwrap()
        };
        let [up, work, down] = [Use::Upload, Use::Device, Use::Download].map(stream);
        let [mut from, mut middle, mut to] =
            [&up, &work, &down].map(|it| it.alloc(3 * MIB + 1).unwrap());
        from.as_mut_slice::<u8>().unwrap().fill(9);
        work.copy(&mut middle, &from).unwrap();
        work.copy(&mut to, &middle).unwrap();
        assert!(to.as_slice::<u8>().unwrap().iter().all(|&byte| byte == 9));
    });
}

#[test]
fn a_submission_of_the_users_own_runs_between_a_streams_steps() {
    run(false, |vulkan| {
        let stream = Device::new(vulkan.clone()).unwrap().new_stream().unwrap();
        let mut buffer = stream.alloc(MIB).unwrap();
        stream.fill(&mut buffer, 1).unwrap();
        let (before, reached) = vulkan.signal(stream.raw()).unwrap();
        let device = &vulkan.handles().device;
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: the queue is held while it is used, and the semaphore outlives all the work.
        unsafe {
            let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
            let (waits, signals) = ([before], [device.create_semaphore(&info, None).unwrap()]);
            let reached = [reached];
            let mut values = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&reached)
                .signal_semaphore_values(&[5]);
            let submit = vk::SubmitInfo::default()
                .wait_semaphores(&waits)
                .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
                .signal_semaphores(&signals)
                .push_next(&mut values);
            vulkan
                .with_queues(|queues| device.queue_submit(queues[0], &[submit], vk::Fence::null()))
                .unwrap();
            vulkan.wait(stream.raw(), signals[0], 5).unwrap();
            stream.synchronize().unwrap();
            assert_eq!(device.get_semaphore_counter_value(signals[0]), Ok(5));
            device.destroy_semaphore(signals[0], None);
        }
    });
}

#[test]
fn no_value_is_given_to_wait_for_while_a_task_holds_its_signal_back() {
    run(false, |vulkan| {
        let stream = Device::new(vulkan.clone()).unwrap().new_stream().unwrap();
        let slow = || std::thread::sleep(std::time::Duration::from_millis(100));
        stream.run(slow).unwrap();
        let (semaphore, value) = vulkan.signal(stream.raw()).unwrap();
        // SAFETY: the semaphore lives as long as the stream.
        let reached = unsafe { (vulkan.handles().device).get_semaphore_counter_value(semaphore) };
        assert_eq!(reached, Ok(value));
    });
}

#[test]
fn threads_share_a_device_while_host_tasks_hold_their_streams_back() {
    run(true, |vulkan| {
        let device = Device::builder(vulkan).limit(32 * MIB).build().unwrap();
        std::thread::scope(|scope| {
            for byte in 1..=4 {
                let device = &device;
                scope.spawn(move || {
                    let [writer, reader] = [(); 2].map(|()| device.new_stream().unwrap());
                    for round in 1..20 {
                        let mut buffer = writer.alloc(round * 100_003).unwrap();
                        writer.run(std::thread::yield_now).unwrap();
                        writer.fill(&mut buffer, byte).unwrap();
                        assert!(bytes(&reader, &buffer) == vec![byte; buffer.len() as usize]);
                    }
                });
            }
        });
        device.check().unwrap();
    });
}

#[test]
fn the_layers_notice_two_streams_that_race() {
    on_device(|rig| {
        let vulkan = rig.join(Vulkan::builder().pages(false));
        let (streams, copies) = (vulkan.streams().unwrap(), vulkan.copies().unwrap());
        let address = vulkan.acquire(MIB.into()).unwrap().address;
        let place = vulkan.locate(address).unwrap();
        let device = &vulkan.handles().device;
        // SAFETY: the region is live, and nobody reads what the two fills leave.
        unsafe {
            copies.fill(RawStream::DEFAULT, address, 1, 4).unwrap();
            let fill = |commands| device.cmd_fill_buffer(commands, place.buffer, 0, 4, 2);
            vulkan.record(streams.create_stream(0).unwrap(), fill).ok();
        }
        drop(vulkan);
        let messages = rig.take_messages();
        assert!(
            messages.iter().any(|it| it.contains("WRITE_AFTER_WRITE")),
            "{messages:?}"
        );
    });
}
