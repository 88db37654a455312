//! When each buffer will be wanted again. Time is counted in pins.
//!
//! With no evidence, a buffer is expected after as long as it has lain unused, which is
//! least-recently-used. That reloads everything on each pass of a loop, so a loop is looked for:
//! in a buffer's own intervals, and in misses that come in the order of their last pins. A loop's
//! buffers are expected a period after their last pin, so that the newest is evicted and a fixed part
//! stays. Each such eviction is a bet, and bets that are lost bring the policy back towards the oldest.

/// How many misses in a loop's order are remembered, so that a few strays don't end it.
const MOST_CONFIDENCE: u8 = 8;

/// Pins of one buffer that are this close together are one use, as by a layer's several kernels.
/// With few `resident` buffers, a whole loop may be shorter.
pub(super) fn burst(resident: u64) -> u64 {
    (resident / 4).clamp(1, 8)
}

/// How far two passes of one loop may differ.
fn slack(period: u64) -> u64 {
    period / 32 + 1
}

/// One buffer's past.
#[derive(Clone, Copy, Default)]
pub(super) struct History {
    /// 0 before the first.
    pub last_pin: u64,
    /// When it was last asked to the device with no pin.
    pub touched: u64,
    /// Between its last two uses; 0 until there have been two.
    interval: u64,
    /// Whether the interval before that was the same.
    is_regular: bool,
    /// The latest gap within a use, and so how long a use may go on.
    echo: u8,
    /// Whether it has had no pin since it was made.
    is_new: bool,
    /// The period that it was evicted on the strength of; 0 if none.
    pub bet: u64,
}

impl History {
    /// That of a buffer that is made on the device, which counts as its first use.
    pub fn born(now: u64) -> Self {
        Self {
            last_pin: now,
            is_new: true,
            ..Self::default()
        }
    }

    #[inline]
    pub fn note_pin(&mut self, now: u64, burst: u64) {
        let gap = now.saturating_sub(self.last_pin);
        if self.last_pin > 0 && gap <= burst {
            self.echo = if self.is_new { 0 } else { gap as u8 };
        } else if self.last_pin > 0 {
            self.is_regular = gap.abs_diff(self.interval) <= slack(gap);
            self.interval = gap;
        }
        (self.last_pin, self.is_new) = (now, false);
    }
}

/// What a device's misses have shown.
#[derive(Clone, Copy, Default)]
pub(super) struct Trend {
    period: u64,
    /// The last pin of the buffer that was missed last.
    position: u64,
    confidence: u8,
    /// The pins from one of the loop's buffers to the next.
    stride: u64,
    /// How many buffers were on the device.
    resident: u64,
    /// No bet is made on a buffer that was pinned fewer pins ago than this.
    guard: f64,
}

impl Trend {
    /// A buffer is wanted that is not among the `resident` ones.
    pub fn note_miss(&mut self, history: &mut History, now: u64, resident: u64) {
        if history.last_pin == 0 {
            return;
        }
        let gap = now.saturating_sub(history.last_pin);
        let is_next = history.last_pin > self.position;
        // The first miss of all is taken for a loop's: waiting for a second would evict what that needs next.
        if self.position == 0 || (is_next && gap.abs_diff(self.period) <= slack(gap)) {
            self.confidence = MOST_CONFIDENCE.min(self.confidence + 1);
            // With no bets there are no wins, so the guard also wears off by itself.
            self.guard *= 1.0 - 0.25 / resident.max(1) as f64;
            (self.stride, self.resident) = (
                (history.last_pin - self.position).min(burst(resident)),
                resident,
            );
            (self.period, self.position) = (gap, history.last_pin);
        } else if gap > burst(resident) {
            self.confidence = self.confidence.saturating_sub(2);
            if self.confidence == 0 {
                (self.period, self.position) = (gap, history.last_pin);
            }
        }
        match std::mem::take(&mut history.bet) {
            0 => {}
            period if gap >= period / 2 => self.guard = (self.guard - 1.0).max(0.0),
            _ if self.guard < 2.0 * gap as f64 => self.guard += 2.0 + gap as f64 / 16.0,
            _ => {}
        }
    }

    /// The latest pin whose buffer may be bet on.
    pub fn newest_bet(&self, now: u64) -> u64 {
        now.saturating_sub(self.guard as u64)
    }

    /// Judges by `candidates`, which include the buffers that have lain unused the longest.
    pub fn forecast(self, now: u64, candidates: impl Iterator<Item = History>) -> Forecast {
        let mut forecast = Forecast {
            trend: self,
            now,
            horizon: 0,
            longest_period: 0,
        };
        for history in candidates {
            let age = forecast.age(&history);
            // A loop that has come round only once is trusted if most of it fits: a bet then gains the most.
            let is_trusted = |period: &u64| {
                history.interval > period / 2
                    || period.saturating_sub(age) <= age.min(self.resident * self.stride) * 3 / 2
            };
            if let Some(period) = forecast.period_of(&history).filter(is_trusted) {
                forecast.horizon = forecast.horizon.max(age);
                forecast.longest_period = forecast.longest_period.max(period);
            }
        }
        forecast
    }
}

/// The expectations of one moment.
pub(super) struct Forecast {
    trend: Trend,
    now: u64,
    /// The age of the oldest buffer that is in a loop. Any that is older has fallen out of use.
    horizon: u64,
    longest_period: u64,
}

impl Forecast {
    pub fn sees_a_loop(&self) -> bool {
        self.horizon > 0
    }

    fn age(&self, history: &History) -> u64 {
        self.now
            .saturating_sub(history.last_pin.max(history.touched))
            + 1
    }

    /// That of the loop that the buffer is in, unless it is overdue.
    fn period_of(&self, history: &History) -> Option<u64> {
        let Trend { period, .. } = self.trend;
        let fits_trend = history.interval == 0 || history.interval > period / 2;
        (history.is_regular.then_some(history.interval))
            .or((self.trend.confidence > 0 && fits_trend).then_some(period))
            .filter(|&period| self.age(history) <= period + slack(period))
    }

    /// The period that evicting the buffer would be a bet on.
    pub fn bet_on(&self, history: &History) -> Option<u64> {
        let may_bet = (u64::from(history.echo) + 1..=self.horizon).contains(&self.age(history))
            && history.last_pin <= self.trend.newest_bet(self.now);
        self.period_of(history).filter(|_| may_bet)
    }

    /// How little the buffer would be missed: at least 1, and the greatest is evicted first.
    pub fn distance(&self, history: &History) -> f64 {
        let age = self.age(history) as f64;
        if let Some(period) = self.bet_on(history) {
            // Whichever of a loop's buffers goes, it is read once in each pass.
            return (2.0 * period as f64 - age).max(1.0);
        }
        let beyond_loops = 2.0 * self.longest_period as f64;
        if self.age(history) > self.horizon {
            age * (beyond_loops / self.horizon.max(1) as f64).max(1.0)
        } else if history.is_regular && self.period_of(history).is_none() {
            age + beyond_loops
        } else {
            age
        }
    }
}
