//! The driver's state, and the way into it.
//!
//! D1. One lock guards everything, and is never held across a host function or a wait.
//! D2. A refused call changes nothing, except that it may spoil a capture.
//! D3. `known` is the work that the host has been told has ended: by a query, a wait,
//!     or the start of a later host function.

mod api;
mod capture;
mod clock;
mod context;
mod controls;
mod engine;
mod memory;
mod streams;
mod work;

use crate::{Fault, Feature, Rule, Violation};
use clock::Clock;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

const OUT_OF_MEMORY: Refusal = Refusal::Code(2);
const NOT_READY: Refusal = Refusal::Code(600);
const NOT_SUPPORTED: Refusal = Refusal::Code(801);
const PATIENCE: Duration = Duration::from_secs(60);

/// Why a call fails: in the ordinary course of things, or by the caller's fault.
enum Refusal {
    Code(u32),
    Broken(Rule),
}

impl From<Rule> for Refusal {
    fn from(rule: Rule) -> Self {
        Self::Broken(rule)
    }
}

type Answer<T = ()> = Result<T, Refusal>;

fn require(holds: bool, otherwise: impl Into<Refusal>) -> Answer {
    holds.then_some(()).ok_or(otherwise.into())
}

#[derive(Default)]
struct State {
    devices: [context::Device; 2],
    withheld: Vec<Feature>,
    offers_rdma: bool,
    rdma_refusal: Option<u32>,
    rdma_chunks: u64,
    address_limit: Option<u64>,
    memory: memory::Memory,
    streams: streams::Streams,
    events: HashMap<u64, streams::Event>,
    captures: HashMap<u64, capture::Capture>,
    graphs: HashMap<u64, Vec<work::Work>>,
    closed_gates: HashSet<u64>,
    known: Clock,
    lag: Duration,
    handles_made: u64,
    /// The function that is being served.
    call: &'static str,
    calls: HashMap<&'static str, u64>,
    faults: Vec<Fault>,
    faults_fired: u64,
    violations: VecDeque<Violation>,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| Mutex::new(State::start()));
/// Signalled when there may be new work to run.
static QUEUED: Condvar = Condvar::new();
/// Signalled when work has ended.
static ENDED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().expect("the stand-in itself has not panicked")
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| {
            eprintln!("stand-in driver: {name} must be a whole number, not {text:?}");
            std::process::exit(2)
        })
    })
}

extern "C" fn fail_if_rules_were_broken() {
    let broken = lock().violations.len();
    if broken > 0 {
        eprintln!("stand-in driver: failing the program for {broken} broken rule(s)");
        // SAFETY: the process is exiting, and a null stream means all of them.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(70)
        }
    }
}

impl State {
    fn start() -> Self {
        let mut state = Self {
            lag: Duration::from_micros(setting("STANDIN_LAG_US", 200)),
            ..Self::default()
        };
        let capacity = setting("STANDIN_DEVICE_BYTES", 1 << 30);
        state.memory.limits = [capacity, capacity, 1 << 30];
        for device in 0..state.devices.len() {
            state.streams.add(device, true);
        }
        std::thread::spawn(engine::run);
        // SAFETY: the function lives as long as the library, which is in use until exit.
        unsafe { libc::atexit(fail_if_rules_were_broken) };
        state
    }

    fn new_handle(&mut self) -> u64 {
        self.handles_made += 1;
        0x1000 + self.handles_made * 16
    }

    fn has(&self, feature: Feature) -> bool {
        !self.withheld.contains(&feature)
    }

    fn report(&mut self, rule: Rule) {
        let call = self.call;
        let violation = Violation { rule, call };
        eprintln!("stand-in driver: {violation}");
        self.violations.push_back(violation);
    }

    /// Fails if a fault strikes this call, or the thread's context is ruined.
    fn check_health(&mut self) -> Answer {
        for fault in &mut self.faults {
            if fault.call.is_some_and(|call| call != self.call) || fault.strikes == 0 {
                continue;
            }
            if fault.spared == 0 {
                fault.strikes -= 1;
                self.faults_fired += 1;
                return Err(Refusal::Code(fault.code));
            }
            fault.spared -= 1;
        }
        context::current().map_or(Ok(()), |device| self.check_intact(device))
    }
}

/// Serves one call. If `body` gives a clock, the caller waits for that work.
fn serve<Wait: Into<Clock>>(
    name: &'static str,
    body: impl FnOnce(&mut State) -> Answer<Wait>,
) -> u32 {
    let name = name.trim_end_matches("_v2");
    let mut state = lock();
    state.call = name;
    *state.calls.entry(name).or_default() += 1;
    let allowed = require(!engine::in_host_function(), Rule::CalledFromHostFunction);
    let answer = match allowed.and_then(|()| body(&mut state)).map(Into::into) {
        Ok(awaited) => {
            let waited =
                ENDED.wait_timeout_while(state, PATIENCE, |state| !state.has_run(&awaited));
            state = waited.expect("the stand-in itself has not panicked").0;
            state.call = name;
            require(state.has_run(&awaited), Rule::Hang).and_then(|()| state.learn(&awaited))
        }
        Err(refusal) => Err(refusal),
    };
    match answer {
        Ok(()) => 0,
        Err(Refusal::Code(code)) => code,
        Err(Refusal::Broken(rule)) => {
            state.report(rule);
            rule.code()
        }
    }
}
