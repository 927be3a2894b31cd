//! Ordinary code, with no hint to the optimiser. The tests find a line by the comment at its end.

mod hosts;
mod hung;
mod locks;
mod medley;
mod patient;
mod polls;
mod stalls;
pub mod time;
mod waits;
mod wakers;

use std::time::{Duration, Instant};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn compute(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {} // computes
}

/// The argument after the scene's name.
pub fn variant() -> String {
    std::env::args().nth(2).unwrap_or_default()
}

/// Ends the process as the variant says.
pub fn die() -> ! {
    let signal = match variant().as_str() {
        "term" => libc::SIGTERM,
        "kill" => libc::SIGKILL,
        "abort" => std::process::abort(),
        _ => 0,
    };
    // SAFETY: the call touches no memory.
    unsafe { libc::raise(signal) };
    std::process::exit(0)
}

fn die_after(millis: u64) {
    std::thread::spawn(move || {
        std::thread::sleep(ms(millis));
        die()
    });
}

pub fn run() {
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "everywhere" => polls::everywhere(),
        "turns" => polls::turns(),
        "in_place" => polls::in_place(),
        "restless" => polls::restless(),
        "slow_drop" => polls::slow_drop(),
        "medley" => medley::medley(),
        "hangs" => waits::hangs(),
        "deadlock" => waits::deadlock(),
        "lock_queue" => waits::lock_queue(),
        "full_pool" => waits::full_pool(),
        "leak" => waits::leak(),
        "healthy" => waits::healthy(),
        "victims" => waits::victims(),
        "frozen" => waits::frozen(),
        "children" => wakers::children(),
        "polled_again" => time::polled_again(),
        "never_parks" => wakers::never_parks(),
        "heartbeat" => wakers::heartbeat(),
        "branches" => wakers::branches(),
        "recursion" => wakers::recursion(),
        "burst" => wakers::burst(),
        "small_stacks" => wakers::small_stacks(),
        "planted" => time::planted(),
        "in_a_row" => time::in_a_row(),
        "behind_an_actor" => time::behind_an_actor(),
        "starved_buffer" => time::starved_buffer(),
        "redials" => time::redials(),
        "retries" => time::retries(),
        "patient" => patient::patient(),
        "pool_taken_twice" => stalls::pool_taken_twice(),
        "unanswered" => stalls::unanswered(),
        "clients_give_up" => stalls::clients_give_up(),
        "blocks_in_place_for_good" => stalls::blocks_in_place_for_good(),
        "guard_over_a_query" => stalls::guard_over_a_query(),
        "lock_in_a_job" => stalls::lock_in_a_job(),
        "left_without_wakers" => stalls::left_without_wakers(),
        "crossed" => stalls::crossed(),
        "hung" => hung::hung(),
        "bustling" => hung::bustling(),
        "futexes" => locks::futexes(),
        "held" => locks::held(),
        "reads_twice" => locks::reads_twice(),
        "dies" => hosts::dies(),
        "serves" => hosts::serves(),
        "closes" => hosts::closes(),
        "mistreated" => hosts::mistreated(),
        "fills_the_disk" => hosts::fills_the_disk(),
        "daemon" => hosts::daemon(),
        other => panic!("there is no scene {other:?}"),
    }
}
