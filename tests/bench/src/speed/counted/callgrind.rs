//! Counting what one program or library does, from callgrind's profile.

use std::collections::HashMap;
use std::path::Path;

/// The model device calls this function once for each.
const WORK_REQUEST: &str = "model_work_request";
const ALLOCATORS: [&str; 4] = ["malloc", "calloc", "realloc", "posix_memalign"];
/// Their work is not Laneway's.
const LEFT_OUT: [&str; 2] = ["clock.so", "libibverbs_model.so"];

#[derive(Clone, Copy)]
pub struct Counts {
    pub instructions: f64,
    pub atomics: f64,
    pub system_calls: f64,
    pub allocations: f64,
    pub work_requests: f64,
}

/// The command, up to the program to run.
pub fn command(profile: &Path) -> Vec<String> {
    let words =
        "valgrind --tool=callgrind --collect-bus=yes --collect-systime=yes --compress-strings=no --compress-pos=no";
    words.split(' ').map(Into::into).chain([format!("--callgrind-out-file={}", profile.display())]).collect()
}

/// What the longer run adds to the shorter for each of its further `items`, in the file named `object`.
pub fn for_each_item([short, long]: [&str; 2], items: u32, object: &str) -> Counts {
    let [short, long] = [short, long].map(|profile| tally(profile, object));
    let each = |names: &[&str]| {
        let total = |counts: &HashMap<_, i64>| names.iter().filter_map(|name| counts.get(name)).sum::<i64>();
        (total(&long) - total(&short)).max(0) as f64 / f64::from(items)
    };
    Counts {
        instructions: each(&["Ir"]),
        atomics: each(&["Ge"]),
        system_calls: each(&["sysCount"]),
        allocations: each(&ALLOCATORS),
        work_requests: each(&[WORK_REQUEST]),
    }
}

/// The total of each event in `object` and in what it calls, such as libc, and how often it calls each function.
fn tally<'a>(profile: &'a str, object: &str) -> HashMap<&'a str, i64> {
    let number = |text: &str| text.parse::<i64>().unwrap_or(0);
    let mut counts = HashMap::new();
    let mut events = Vec::new();
    let mut is_ours = false;
    let mut called_object = None;
    let mut callee = "";
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        let mut costs = "";
        if let Some(names) = line.strip_prefix("events: ") {
            events = names.split(' ').collect();
        } else if let Some(name) = line.strip_prefix("ob=") {
            is_ours = name.ends_with(object);
        } else if let Some(name) = line.strip_prefix("cob=") {
            called_object = Some(name);
        } else if let Some(name) = line.strip_prefix("cfn=") {
            callee = name;
        } else if let Some(calls) = line.strip_prefix("calls=") {
            if is_ours || callee == WORK_REQUEST {
                *counts.entry(callee).or_default() += calls.split(' ').next().map_or(0, number);
            }
            // The next line is the whole cost of those calls.
            let inclusive = lines.next().unwrap_or_default();
            let is_library = |name: &str| !LEFT_OUT.iter().chain([&object]).any(|other| name.ends_with(other));
            // That function of libc's only calls back into the program.
            if called_object.take().is_some_and(is_library) && !callee.starts_with("__libc_start_main") {
                costs = inclusive;
            }
        } else if line.starts_with(|first: char| first.is_ascii_digit()) {
            costs = line;
        }
        for (event, cost) in events.iter().zip(costs.split(' ').skip(1)).filter(|_| is_ours) {
            *counts.entry(*event).or_default() += number(cost);
        }
    }
    counts
}
