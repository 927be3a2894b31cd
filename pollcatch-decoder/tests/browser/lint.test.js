// A page's files share one scope, so they are linted as the page has them: joined.

import js from "@eslint/js";
import { Linter } from "eslint";
import globals from "globals";
import assert from "node:assert/strict";
import { test } from "node:test";
import { V2, V3, decoder } from "./support.js";

for (const command of [["report", V3], ["diff", V2, V3]]) {
  test(`the script of ${command[0]} passes ESLint`, () => {
    const script = decoder(...command, "--html").split("<script>")[1].split("</script>")[0];
    const asText = ["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property }));
    const rules = { ...js.configs.recommended.rules, eqeqeq: "error", "prefer-const": "error", "no-restricted-properties": ["error", ...asText] };
    const problems = new Linter().verify(script, { languageOptions: { sourceType: "script", globals: globals.browser }, rules });
    assert.deepEqual(problems.map(({ line, message }) => `${message}: ${script.split("\n")[line - 1]}`), []);
  });
}
