//! Files made to crash, hang or deceive the decoder.

use crate::read_everything::read_everything;
use crate::support::*;

#[test]
fn names_stay_text_in_every_output() {
    let commands: [&[&str]; 9] = [
        &["longpolls"],
        &["longpolls", "--json"],
        &["report"],
        &["report", "--json"],
        &["report", "--html"],
        &["export"],
        &["events"],
        &["events", "--json"],
        &["check", "--max", "10ms"],
    ];
    for command in commands {
        let out = run(&[command, &[V2]].concat()).out;
        assert!(!out.is_empty() && !out.contains(['\x1b', '\u{9b}', '\u{202e}']), "{command:?}");
    }
    assert!(
        run(&["longpolls", "--json", V2]).json()[4]["label"].as_str().unwrap().ends_with("\x1b[2J;\n\u{9b}\u{202e}")
    );
    let page = run(&["report", "--html", V2]).out;
    assert!(page.matches("</script>").count() == 2 && !page.contains("<img"));
}

#[test]
fn cut_and_mutated_recordings_never_panic_or_hang() {
    let mut random = fastrand::Rng::with_seed(0x5eed);
    let mut original = [read(V3), read(V2), read(V1)].concat();
    std::io::copy(&mut flate2::read::GzDecoder::new(&read(V4)[..]), &mut original).unwrap();
    let whole = read_everything(&original);
    let mut still_read = 0;
    for round in 0..1500 {
        let mut bytes = original.clone();
        for _ in 0..random.usize(1..6) {
            // Headers, events and pools are a small part of the file, so they are aimed at.
            let pool = header_field(&original, 16) as usize;
            let at = [random.usize(..68), random.usize(pool - 1500..pool + 2000), random.usize(..bytes.len() - 9)]
                [round % 3];
            match random.u8(..3) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = random.u8(..),
                _ => bytes[at..at + 9].fill(0xff),
            }
        }
        if round % 4 == 0 {
            bytes.truncate(random.usize(..bytes.len()));
        }
        still_read += usize::from(read_everything(&bytes) >= whole - 1);
        if round % 100 == 0 {
            for command in [
                &["report", "--html"][..],
                &["export", "--format", "pprof"],
                &["longpolls", "--include-non-pollcatch"],
                &["events"],
                &["futures"],
            ] {
                assert!(run_on(&bytes, &[command, &["input"]].concat()).status <= 1, "round {round}: {command:?}");
            }
        }
    }
    assert!(still_read > 500, "damage to one chunk should spare the others");
}

fn int(value: usize) -> [u8; 4] {
    [0, 7, 14, 21].map(|shift| (value >> shift) as u8 & 0x7f | if shift < 21 { 0x80 } else { 0 })
}

/// A chunk whose metadata has this tree, over the strings below, and whose one pool has these entries for type 7.
fn chunk(tree: &[u8], entries: &[u8]) -> Vec<u8> {
    let strings = ["root", "class", "field", "name", "id", "7", "T"];
    let table: Vec<u8> = strings.iter().flat_map(|text| [&[3, text.len() as u8], text.as_bytes()].concat()).collect();
    let record = |body: Vec<u8>| [&int(body.len() + 4)[..], &body].concat();
    let metadata = record([&[0, 0, 0, 0, 7], &table[..], tree].concat());
    let pool = record([&[1, 0, 0, 0, 0, 1, 7], entries].concat());
    let fields = [68 + metadata.len() + pool.len(), 68 + metadata.len(), 68, 0, 0, 0, 1]
        .map(|field| (field as u64).to_be_bytes());
    [&b"FLR\0\0\x02\0\0"[..], &fields.concat(), &[0; 4], &metadata, &pool].concat()
}

#[test]
fn what_is_beyond_the_limits_is_refused_by_name() {
    let class = |fields: &[u8]| [&[0, 0, 1, 1, 2, 3, 6, 4, 5], fields].concat();
    let holds_itself = class(&[1, 2, 2, 3, 6, 1, 5, 0]);
    let mut huge = read(V1);
    huge[8..16].copy_from_slice(&(1u64 << 40).to_be_bytes());
    let mut endless = read(V1)[..68].to_vec();
    endless[8..16].copy_from_slice(&(1u64 << 30).to_be_bytes());
    let zeros = gzip(&vec![0; 8 << 20]);
    run_on(&chunk(&holds_itself, &[0]), &["duration", "input"]).says(0, &[]);
    let cases = [
        (chunk(&[0, 0, 1].repeat(100_000), &[0]), "nested more than 16"),
        (chunk(&holds_itself, &[1, 1, 0]), "nested more than 16"),
        (chunk(&class(&[0]), &[1, 1]), "no fields"),
        (chunk(&holds_itself, &[0xff; 9]), "runs past"),
        (huge, "1 GiB"),
        (zeros.repeat(1000), "not a JFR recording"),
        ([gzip(&endless), zeros.repeat(1000)].concat(), "400 times"),
        (gzip(&gzip(&gzip(&read(V1)))), "nested more than 2"),
    ];
    for (bytes, cause) in cases {
        run_on(&bytes, &["report", "input"]).says(1, &["input: at byte", cause]);
    }
    run_on(
        &[read(V1), b"FLR\0\0\x02\0\0".iter().chain(&[1; 60]).copied().collect::<Vec<u8>>().repeat(5000)].concat(),
        &["report", "input"],
    )
    .says(0, &["64 damaged stretches"]);
}
