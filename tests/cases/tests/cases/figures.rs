//! Every output gives the same counts and lengths, whatever was recorded.

use crate::support::*;
use pollcatch_analysis::text::{Nanos, counted};
use serde_json::Value;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().unwrap().iter()
}

fn page_data(scene: &Scene) -> Value {
    scene.decode("report . -o page.html").says(0, &[]);
    let page = std::fs::read_to_string(scene.dir.path().join("page.html")).unwrap();
    let data = page.split_once(r#"type="application/json">"#).unwrap().1;
    data.split_once("</script>").unwrap().0.parse().unwrap()
}

#[test]
fn the_exit_line_the_terminal_the_page_and_the_json_agree() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (unfinished, polls) = (seed % 2 * random.u64(200..1400), random.usize(4..12));
        let numbers: String = (0..3 * polls).map(|_| format!(",{}", random.u64(15..60))).collect();
        let scene = record(&format!("medley {unfinished}{numbers}"));
        let (report, page, terminal) = (scene.report(), page_data(&scene), scene.decode("report . --top 100"));
        let count = number(&report["long_polls"]);
        scene.ran.says(0, &[&format!("caught {}", counted(count, "long poll"))]);
        assert_eq!(page["report"], report, "seed {seed}");

        // A row holds a poll's start, length, thread, facts, whether it ended, and its causes' shares.
        let rows = list(&page["polls"]);
        let mut drawn: Vec<u64> = rows.clone().map(|row| number(&row[1])).collect();
        let polls = scene.json("longpolls .");
        let blamed = polls.iter().filter(|poll| poll["excused"] == false);
        let mut listed: Vec<u64> = blamed.map(|poll| number(&poll["duration_ns"])).collect();
        for lengths in [&mut drawn, &mut listed] {
            lengths.sort_unstable();
        }
        assert!(count > 0 && drawn.len() as u64 == count && drawn == listed, "seed {seed}: {drawn:?}, {listed:?}");

        for (rank, cause) in list(&report["causes"]).enumerate() {
            let share = |row: &Value| list(&row[5]).find(|share| share[0] == rank).map(|share| number(&share[1]));
            let its = rows.clone().filter(|row| share(row).is_some());
            let from_page = [
                its.clone().count() as u64,
                its.clone().filter(|row| row[4] == false).count() as u64,
                its.clone().filter_map(share).sum(),
                its.map(|row| number(&row[1])).max().unwrap(),
            ];
            let figures = ["count", "unfinished", "total_ns", "longest_poll_ns"].map(|name| number(&cause[name]));
            assert_eq!(from_page, figures, "seed {seed}: {cause}");

            let [count, unfinished, total, longest] = figures;
            let (start, polls) = (format!("{} (", Nanos(total)), format!(") in {},", counted(count, "poll")));
            let is_its = |line: &&str| line.contains(&start) && line.contains(&polls);
            let line = terminal.out.lines().filter(is_its).find(|line| line.ends_with(&Nanos(longest).to_string()));
            let line = line.unwrap_or_else(|| panic!("seed {seed}: {figures:?} in {}", terminal.out));
            assert_eq!([line.contains("at least"), !line.contains("p99")], [unfinished > 0; 2], "{line}");
        }
        let total: u64 = list(&report["causes"]).map(|cause| number(&cause["total_ns"])).sum();
        assert_eq!(report["total_ns"], total);
        terminal.says(0, &[&format!(" took {}, with", Nanos(total))]);
        assert!(rows.clone().all(|row| list(&row[5]).map(|share| number(&share[1])).sum::<u64>() <= number(&row[1])));
    }
}
