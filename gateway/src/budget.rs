//! A shared count with a ceiling, of which each reservation has a part until it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paceline_protocol::{ApiError, ErrorKind};

#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

pub(crate) struct Reservation {
    budget: Budget,
    limit: usize,
    amount: usize,
}

impl Budget {
    pub(crate) fn used(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// A reservation of nothing yet.
    pub(crate) fn reserve_up_to(&self, limit: usize) -> Reservation {
        Reservation {
            budget: self.clone(),
            limit,
            amount: 0,
        }
    }

    /// One unit, unless `limit` are out.
    pub(crate) fn try_one(&self, limit: usize) -> Option<Reservation> {
        let mut reserved = self.reserve_up_to(limit);
        reserved.resize(1).ok().map(|()| reserved)
    }

    pub(crate) fn one(&self) -> Reservation {
        self.0.fetch_add(1, Relaxed);
        Reservation {
            budget: self.clone(),
            limit: usize::MAX,
            amount: 1,
        }
    }
}

impl Reservation {
    pub(crate) fn check_room(&self, more: usize) -> Result<(), ApiError> {
        if self.budget.used().saturating_add(more) > self.limit {
            Err(self.exhausted())
        } else {
            Ok(())
        }
    }

    pub(crate) fn resize(&mut self, amount: usize) -> Result<(), ApiError> {
        if amount != self.amount {
            let resized = |used: usize| {
                Some(used - self.amount + amount)
                    .filter(|&total| total <= self.limit || amount < self.amount)
            };
            self.budget
                .0
                .fetch_update(Relaxed, Relaxed, resized)
                .map_err(|_| self.exhausted())?;
            self.amount = amount;
        }
        Ok(())
    }

    fn exhausted(&self) -> ApiError {
        let message = format!(
            "the gateway is holding its limit of {} buffered bytes; try again shortly",
            self.limit
        );
        ApiError::new(429, "buffers_full", message).with_kind(ErrorKind::Local)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.amount, Relaxed);
    }
}
