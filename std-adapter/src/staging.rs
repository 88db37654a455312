//! Host memory for blocking copies. If a wait fails the copy may yet run, which is
//! why it never touches the caller's own memory.

use crate::line::Fence;
use crate::{Error, Stream};
use std::mem::ManuallyDrop;

/// Staging whose wait failed. What is still here when this is dropped is leaked.
#[derive(Default)]
pub(crate) struct Stranded(Vec<(Fence, ManuallyDrop<Vec<u8>>)>);

impl Stranded {
    /// Frees the staging whose copies `have_ended`.
    pub fn free(&mut self, have_ended: impl Fn(&Fence) -> bool) {
        for (_, staging) in self.0.extract_if(.., |(fence, _)| have_ended(fence)) {
            drop(ManuallyDrop::into_inner(staging));
        }
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, staging)| staging.len()).sum()
    }
}

impl Stream {
    /// Has `copy` queue a copy to or from `staging`, and waits for it.
    pub(crate) fn staged(
        &self,
        mut staging: Vec<u8>,
        copy: impl FnOnce(*mut u8) -> Result<(), Error>,
    ) -> Result<Vec<u8>, Error> {
        // Nothing is queued that could not be waited for.
        crate::task::refuse_in_task()?;
        self.enter_uncaptured()?;
        copy(staging.as_mut_ptr())?;
        let staging = ManuallyDrop::new(staging);
        if let Err(error) = self.wait_until_idle() {
            let stranded = &mut self.shared().central.lock().stranded;
            stranded.0.push((Fence::now(self.line()), staging));
            return Err(error);
        }
        Ok(ManuallyDrop::into_inner(staging))
    }
}
