//! Parts of files that are no longer needed. Dropping one calls the file system, so a
//! worker does that, and whoever needs the space waits for it.

use super::file_io::Source;
use crate::sys::{Mutex, Pacing, Share, Workers};
use std::sync::Arc;

pub(crate) struct FileFrees {
    workers: Workers,
    /// Never held across a drop of one.
    items: Mutex<Vec<Box<dyn Source>>>,
    /// Held by whoever is dropping some.
    finishing: Mutex<()>,
}

impl FileFrees {
    pub(super) fn new(workers: Workers) -> Arc<Self> {
        Arc::new(Self {
            workers,
            items: Mutex::default(),
            finishing: Mutex::default(),
        })
    }

    /// It never waits for the disk.
    pub(super) fn queue(self: &Arc<Self>, item: Box<dyn Source>) {
        let mut items = self.items.lock();
        items.push(item);
        let is_first = items.len() == 1;
        drop(items);
        if is_first {
            let file_frees = self.clone();
            // With no thread to be had, it stays until somebody needs the space.
            let _ = self
                .workers
                .post(Share::FileFrees, Pacing::default(), move || {
                    file_frees.finish()
                });
        }
    }

    /// Blocks until all that was queued so far is back with the file system.
    pub fn finish(&self) {
        let _finishing = self.finishing.lock();
        let items = std::mem::take(&mut *self.items.lock());
        drop(items);
    }
}

#[cfg(all(test, feature = "sim", not(loom)))]
mod tests {
    use super::super::entry::Entry;
    use super::super::file_io::{Slot, Space};
    use super::*;
    use crate::sim::Sim;
    use crate::{Device, Error, MIB, PinSet, Spillable, Stream, Tier};
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;
    use std::thread::{self, ThreadId};

    /// A disk with room for one slot, whose frees wait for `stall`.
    struct Disk {
        executor: ThreadId,
        stall: Mutex<()>,
        slots: AtomicU32,
    }

    struct Part(Arc<Disk>);

    impl Space for Arc<Disk> {
        fn allocate(&self, _: u64) -> Result<Box<dyn Slot>, Error> {
            assert_eq!(self.slots.fetch_add(1, SeqCst), 0, "the disk is full");
            Ok(Box::new(Part(self.clone())))
        }
    }

    impl Source for Part {
        fn read(&self, _: u64, _: &mut [u8]) -> Result<(), Error> {
            Ok(())
        }
    }

    impl Slot for Part {
        fn write(&mut self, _: u64, _: &[u8]) -> Result<(), Error> {
            Ok(())
        }
    }

    impl Drop for Part {
        fn drop(&mut self) {
            assert_ne!(thread::current().id(), self.0.executor);
            drop(self.0.stall.lock());
            self.0.slots.fetch_sub(1, SeqCst);
        }
    }

    #[test]
    fn no_way_of_losing_a_copy_in_a_file_waits_for_the_disk() {
        let ways: [fn(Spillable, &Stream); 5] = [
            |buffer, _| drop(buffer),
            |buffer, _| buffer.discard().unwrap(),
            |buffer, stream| drop(buffer.pin_mut(stream).unwrap()),
            |buffer, stream| drop(PinSet::new().write(&buffer).pin(stream).unwrap()),
            |buffer, stream| drop((buffer.try_pin(stream).unwrap(), buffer)),
        ];
        let disk = Arc::new(Disk {
            executor: thread::current().id(),
            stall: Mutex::default(),
            slots: AtomicU32::new(0),
        });
        let (mut builder, space) = (Device::builder(Sim::new()), disk.clone());
        builder.spill.file = Some(Box::new(|| Ok(Box::new(space))));
        let device = builder.build().unwrap();
        let stream = device.default_stream();
        for lose in ways {
            let buffer = stream.alloc_spillable(MIB).unwrap();
            buffer.start_move_to(Tier::File).wait().unwrap();
            buffer.move_to(Tier::Device).unwrap();
            let _stalled = disk.stall.lock();
            lose(buffer, stream);
            let held = (device.spill_stats().file.stored_bytes, &disk.slots);
            assert_eq!((held.0, held.1.load(SeqCst)), (0, 1));
        }
        disk.slots.fetch_add(1, SeqCst);
        let weights = Box::new(Part(disk.clone()));
        drop(Entry::new(stream, &MIB.into(), Some(weights)).unwrap());
        thread::spawn(move || device.trim(0))
            .join()
            .unwrap()
            .unwrap();
        assert_eq!(disk.slots.load(SeqCst), 0);
    }
}
