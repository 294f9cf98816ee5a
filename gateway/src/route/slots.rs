//! `max_in_flight`, as a count that a reload can change while calls are under way.

use std::num::NonZero;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

/// Calls are counted even so, since a reload may bring a cap.
const UNCAPPED: usize = Semaphore::MAX_PERMITS / 2;

pub(super) struct Slots {
    free: Semaphore,
    size: Mutex<Size>,
}

struct Size {
    cap: usize,
    /// Slots in use that go when they are given back, since the cap has fallen.
    surplus: usize,
}

pub(crate) struct Slot<'a> {
    slots: &'a Slots,
}

impl Slots {
    pub(super) fn new(cap: Option<NonZero<usize>>) -> Self {
        let cap = count_of(cap);
        Self {
            free: Semaphore::new(cap),
            size: Mutex::new(Size { cap, surplus: 0 }),
        }
    }

    pub(super) fn resize(&self, cap: Option<NonZero<usize>>) {
        let cap = count_of(cap);
        let mut size = self.size.lock();
        let existing = size.cap + size.surplus;
        self.free.add_permits(cap.saturating_sub(existing));
        let too_many = existing.saturating_sub(cap);
        let surplus = too_many - self.free.forget_permits(too_many);
        *size = Size { cap, surplus };
    }

    pub(super) fn try_take(&self) -> Option<Slot<'_>> {
        Some(self.held(self.free.try_acquire().ok()?))
    }

    pub(super) async fn take(&self) -> Slot<'_> {
        self.held(self.free.acquire().await.expect("it is never closed"))
    }

    fn held(&self, permit: SemaphorePermit) -> Slot<'_> {
        permit.forget();
        Slot { slots: self }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut size = self.slots.size.lock();
        match size.surplus.checked_sub(1) {
            Some(fewer) => size.surplus = fewer,
            None => self.slots.free.add_permits(1),
        }
    }
}

fn count_of(cap: Option<NonZero<usize>>) -> usize {
    cap.map_or(UNCAPPED, |cap| cap.get().min(UNCAPPED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_under_way_count_against_each_new_cap() {
        let slots = Slots::new(None);
        let take_all = |most| std::iter::from_fn(|| slots.try_take()).take(most);
        let mut held: Vec<Slot> = take_all(8).collect();
        slots.resize(NonZero::new(4));
        held.truncate(4);
        assert!(slots.try_take().is_none());
        held.truncate(3);
        held.extend(take_all(9));
        assert_eq!(held.len(), 4);

        slots.resize(NonZero::new(1));
        slots.resize(NonZero::new(6));
        held.extend(take_all(9));
        assert_eq!(held.len(), 6);
    }
}
