// Turns output into the text that a terminal would end up showing. Any bytes become harmless text.
//
// It follows the cursor from line to line, but not along one: text that is written from a line's start replaces it.

/* eslint-disable no-control-regex */
const PIECES = /\x1b\[([0-?]*)[ -/]*([@-~])|[\r\n\b]|[^\r\n\b\x1b]+|\x1b/g;
const UNFINISHED_SEQUENCE = /\x1b(\[[0-?]{0,32})?$/;
/* eslint-enable no-control-regex */
const CONTROLS = /[^\P{Cc}\n\t]/gu;

/** @param {number} maxLength Only this much of the text's end is kept. */
export function terminal(maxLength) {
  let lines = [""];
  let [row, isAtStart, isCut] = [0, true, false];
  /** A frame may end inside a character or a sequence, and the other stream's may come next. */
  const streams = [0, 1].map(() => ({ decoder: new TextDecoder(), rest: "" }));

  /** @param {string} command @param {number} number */
  function obey(command, number) {
    if (command === "A" || command === "F") row = Math.max(0, row - (number || 1));
    if (command === "B" || command === "E") row = Math.min(lines.length - 1, row + (number || 1));
    if (command === "E" || command === "F" || (command === "G" && number <= 1)) isAtStart = true;
    if ((command === "K" || command === "J") && (isAtStart || number > 0)) lines[row] = "";
    if (command === "J" && number === 0) lines.length = row + 1;
  }

  /** @param {string} piece */
  function put(piece) {
    if (piece === "\n") lines[++row] ??= "";
    else if (piece === "\b") lines[row] = lines[row].slice(0, -1);
    else if (piece !== "\r") lines[row] = (isAtStart ? "" : lines[row]) + piece;
    isAtStart = piece === "\n" || piece === "\r";
  }

  function trim() {
    let [first, room] = [lines.length, maxLength];
    while (first > 0 && room > 0) room -= lines[--first].length + 1;
    isCut ||= first > 0 || room < 0;
    [lines, row] = [lines.slice(first), Math.max(0, row - first)];
    if (room < 0) lines[0] = lines[0].slice(-room);
  }

  return {
    /** @param {number} stream @param {Uint8Array} bytes */
    write(stream, bytes) {
      const own = streams[stream % 2];
      const text = own.rest + own.decoder.decode(bytes, { stream: true });
      own.rest = UNFINISHED_SEQUENCE.exec(text)?.[0] ?? "";
      for (const [piece, number, command] of text.slice(0, text.length - own.rest.length).matchAll(PIECES)) {
        if (command) obey(command, Number(number) || 0);
        else put(piece);
      }
    },
    read() {
      trim();
      const text = lines
        .join("\n")
        .replace(CONTROLS, (code) => `\\x${code.charCodeAt(0).toString(16).padStart(2, "0")}`);
      return { text, isCut };
    },
  };
}
