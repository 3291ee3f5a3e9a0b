// This gives the document on the standard input to AsyncAPI's own parser. It prints the errors, or else the events that it has found.
const { readFileSync } = require("node:fs");
const { Parser } = require("@asyncapi/parser");

new Parser().parse(readFileSync(0, "utf8")).then(({ document, diagnostics }) => {
  const errors = diagnostics.filter((diagnostic) => diagnostic.severity <= 1);
  if (!document || errors.length > 0) {
    console.error(errors);
    process.exit(1);
  }
  for (const operation of document.operations()) {
    for (const message of operation.messages()) {
      console.log(operation.action(), operation.channels().all()[0].address(), message.name());
    }
  }
});
