// TARGET names Cargo's folder that holds the decoder and its examples.

import { execFileSync } from "node:child_process";
import { fileURLToPath } from "node:url";

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
export const TARGET = process.env.TARGET ?? here("../../../target/debug");
export const V2 = here("../recordings/poll-v2.jfr");
export const V3 = here("../recordings/poll-v3.jfr");
export const V4 = here("../recordings/poll-v4.jfr.gz");
export const AWAITS_V2 = here("../recordings/awaits-v2.jfr.gz");
export const DUMP_V1 = here("../recordings/dump-v1.jfr.gz");

export const decoder = (...words) => execFileSync(`${TARGET}/pollcatch-decoder`, words, { encoding: "utf8", stdio: "pipe" });
