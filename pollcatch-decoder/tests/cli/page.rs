//! The HTML report, in a browser.

use crate::support::*;
use std::process::Command;

/// Clicks through the page, and leaves what it saw in the title.
const DRIVER: &str = r##"<script>
  const all = (selector) => [...document.querySelectorAll(selector)];
  const view = () => [all("#polls tr[tabindex]").length, all("#flame .own").at(-1).textContent.split(" ")[0], all("#stack .own")[0].textContent];
  const seen = [document.title, all("#causes tr[tabindex]").length, all("img").length, all(".bin").length > 1];
  for (const cause of [1, 0]) {
    all("#causes tr[tabindex]")[cause].click();
    seen.push(view());
  }
  const canvas = all("canvas")[0];
  seen.push(canvas.getContext("2d").getImageData(200, 24, canvas.width - 200, 20).data.some((byte) => byte > 0));
  all("#causes tr[tabindex]")[2].click();
  seen.push(all("#polls .name")[0].textContent.startsWith("</" + "script><img"));
  document.title = JSON.stringify(seen);
</script>"##;

#[test]
#[ignore = "needs chromium"]
fn a_click_on_a_cause_shows_its_polls_and_stacks() {
    let dir = tempfile::tempdir().unwrap();
    let page = dir.path().join("report.html");
    run(&["report", V2, "--html", page.to_str().unwrap()]).says(0, &[]);
    let html = std::fs::read_to_string(&page).unwrap();
    assert!(!html.contains("http:") && !html.contains("https:"), "it is self-contained");
    std::fs::write(&page, html + DRIVER).unwrap();

    let is_root = finish(Command::new("id").arg("-u")).out.trim() == "0";
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --window-size=1280,900 --dump-dom";
    let mut browser = Command::new("chromium");
    browser
        .args(flags.split(' '))
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}/profile", dir.path().display()));
    let dom = finish(browser.arg(&page)).out;
    let title = dom.split_once("<title>").unwrap().1.split_once("</title>").unwrap().0;
    let view = |polls: u32, function: &str| {
        serde_json::json!([polls, format!("make_fixture::{function}"), format!("make_fixture::{function}")])
    };
    assert_eq!(
        title,
        serde_json::json!(["Long polls", 3, 0, true, view(1, "hash_password"), view(4, "read_config"), true, true])
            .to_string()
    );
}
