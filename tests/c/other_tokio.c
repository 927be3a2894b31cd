/* A library that holds the text by which a copy of Tokio is known. */
const char *panic_message(void) { return "JoinHandle polled after completion"; }
