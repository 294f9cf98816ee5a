//! Spreads a kernel over the cores. A token takes hundreds of kernels, so the threads spin between
//! them rather than sleep.
//!
//! candle's pool waits for every thread at each kernel and never yields: if two land on one core,
//! a token takes fifteen times as long. Here a thread that does not turn up is not waited for.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// Below this many multiplications, handing work over costs more than doing it.
const WORTH_SHARING: usize = 16_384;
/// Longer than the pause between two tokens.
const SPIN_FOR: Duration = Duration::from_millis(2);

struct Task<'a> {
    run: &'a (dyn Fn(Range<usize>) + Sync),
    count: usize,
    taken: AtomicUsize,
}

/// The task under way, or null. A helper counts as a visitor before it looks.
static TASK: AtomicPtr<Task> = AtomicPtr::new(std::ptr::null_mut());
static VISITORS: AtomicUsize = AtomicUsize::new(0);
static JOBS_POSTED: AtomicUsize = AtomicUsize::new(0);
/// Locked by the thread whose task it is. Engines in one process take turns at it, so each gets all the cores.
static HELPERS: LazyLock<Mutex<Vec<Thread>>> = LazyLock::new(|| {
    Mutex::new(
        (1..*THREADS)
            .map(|_| thread::spawn(help).thread().clone())
            .collect(),
    )
});
pub(super) static THREADS: LazyLock<usize> = LazyLock::new(candle_core::utils::get_num_threads);

thread_local!(static IS_IN_A_JOB: Cell<bool> = const { Cell::new(false) });

/// Calls `run` on ranges that cover `0..count` once. `cost` is the whole task's, in multiplications.
pub(super) fn share(count: usize, cost: usize, run: impl Fn(Range<usize>) + Sync) {
    if cost < WORTH_SHARING || count <= 1 || IS_IN_A_JOB.get() {
        return run(0..count);
    }

    let helpers = HELPERS.lock();
    let task = Task {
        run: &run,
        count,
        taken: AtomicUsize::new(0),
    };
    TASK.store(std::ptr::from_ref(&task).cast_mut().cast(), SeqCst);
    JOBS_POSTED.fetch_add(1, SeqCst);
    helpers.iter().for_each(Thread::unpark);
    task.work();
    TASK.store(std::ptr::null_mut(), SeqCst);
    while VISITORS.load(SeqCst) > 0 {
        thread::yield_now();
    }
    MutexGuard::unlock_fair(helpers);
}

impl Task<'_> {
    /// The pieces shrink, so that each thread reads long runs of memory and all finish together.
    fn work(&self) {
        let end_of_piece = |start: usize| start + (self.count - start).div_ceil(2 * *THREADS);
        let take = || {
            self.taken.fetch_update(Relaxed, Relaxed, |start| {
                (start < self.count).then(|| end_of_piece(start))
            })
        };
        let working = || {
            for start in std::iter::from_fn(|| take().ok()) {
                (self.run)(start..end_of_piece(start));
            }
        };
        IS_IN_A_JOB.set(true);

        // Unwinding would free the task under the other threads.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(working))
            .unwrap_or_else(|_| std::process::abort());
        IS_IN_A_JOB.set(false);
    }
}

fn help() {
    let mut seen = 0;
    loop {
        let idle_since = Instant::now();
        while JOBS_POSTED.load(SeqCst) == seen {
            if idle_since.elapsed() < SPIN_FOR {
                thread::yield_now();
            } else {
                thread::park();
            }
        }
        seen = JOBS_POSTED.load(SeqCst);
        VISITORS.fetch_add(1, SeqCst);

        // SAFETY: `share` withdraws its task, and then keeps it alive until there are no visitors.
        if let Some(task) = unsafe { TASK.load(SeqCst).as_ref() } {
            task.work();
        }
        VISITORS.fetch_sub(1, SeqCst);
    }
}

pub(super) fn each_row<T: Send>(
    values: &mut [T],
    width: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let rows = values.len() / width;
    let cost = size_of_val(values) / size_of::<f32>();
    let output = Disjoint::new(values);
    share(rows, cost, |rows| {
        // SAFETY: each row is in one range only.
        for row in rows {
            task(row, unsafe { output.part(row * width..(row + 1) * width) });
        }
    });
}

/// A slice that several threads write, each to its own parts.
pub(super) struct Disjoint<'a, T = f32> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers keep the parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(super) fn new(values: &'a mut [T]) -> Self {
        Self {
            start: values.as_mut_ptr(),
            length: values.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// No other part that is in use may overlap `range`.
    #[inline(always)]
    pub(super) unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end);
        assert!(range.end <= self.length);
        // SAFETY: in bounds, and the caller's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Cuts `0..count` into the fewest pieces of at most `most`, as even as can be.
pub(super) fn even_pieces(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = count.div_ceil(most);
    (0..pieces).map(move |piece| piece * count / pieces..(piece + 1) * count / pieces)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_engines_at_once_both_share_their_work_out() {
        let pieces = || {
            let count = AtomicUsize::new(0);
            share(64, usize::MAX, |_| {
                count.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(2));
            });
            count.into_inner()
        };
        let (first, second) = thread::scope(|scope| {
            let other = scope.spawn(pieces);
            (pieces(), other.join().unwrap())
        });
        assert!(first > 1);
        assert!(first == second);
    }
}
