// The review page's script. review.py puts it into review.html.
"use strict";
const $ = (id) => document.getElementById(id);
const { digest, frames, classes, mayo, hidden } = JSON.parse($("contents").textContent);
$("contents").remove();

const TOO_QUICK = 300; // milliseconds: a key that follows itself or a new frame sooner is a slip

let reader = "";
let at = 0; // the frame on show, or frames.length for the last screen
let marks = {}; // by a frame's position: its grade (an index into classes), view and locked
let downloaded = ""; // the table as it was last downloaded
let changes = []; // for undoing: each changed position, with its earlier mark
let justGraded = null; // the frame whose grade has just moved the page on
const lastTimes = {}; // when each kind of key was last pressed
let gradableFrom = 0; // when the frame on show has been there long enough to be seen
let arrival = ""; // what brought the reader to it, in words
let jump = ""; // what U or M did on it
let isArrowDown = false;
let message = "";
let askedFrom = null; // while R asks to lock the frame on show: where the reader was before
let revealed = false;
let compared = false;
const narrow = matchMedia("screen and (max-width: 900px)"); // there the guide covers the picture
let guided = !narrow.matches;

// Storage. All local pages share it, so keys hold the page's digest, and no value holds a path.

const PREFIX = `cloe-review:${digest}:`;
const memory = new Map(); // each reader's work, for a browser that stores nothing

function stored(work) {
  try {
    return work();
  } catch {
    $("problem").hidden = false;
  }
}

function load(name) {
  const saved = memory.get(name) ?? stored(() => localStorage.getItem(PREFIX + name));
  return { at: 0, marks: {}, downloaded: "", ...JSON.parse(saved ?? "{}") };
}

function save() {
  const work = JSON.stringify({ at, marks, downloaded });
  if (stored(() => localStorage.setItem(PREFIX + reader, work) ?? true)) memory.delete(reader);
  else memory.set(reader, work);
}

function readers() {
  const keys = (stored(() => Object.keys(localStorage)) ?? []).filter((k) => k.startsWith(PREFIX));
  const names = new Set([...memory.keys(), ...keys.map((key) => key.slice(PREFIX.length))]);
  return [...names].filter((name) => Object.keys(load(name).marks).length).sort();
}

const wordsOf = (name) => name.replace(/ \(\d+\)$/, "").normalize("NFKC").toLowerCase()
  .match(/[\p{L}\p{M}\p{N}]+/gu) ?? [name];
const spelledAlike = (one, other) => wordsOf(one).join("") === wordsOf(other).join("");
const isPartOf = (one, other) => wordsOf(one).every((word) => wordsOf(other).includes(word));

// The readers whose names are like this one: "dr lee" may be "Dr. Lee", "Dr Lee (2)" or "Lee".
const alike = (typed) => readers().filter((name) =>
  spelledAlike(name, typed) || isPartOf(name, typed) || isPartOf(typed, name));

const graded = (some) => Object.values(some).filter((mark) => mark.grade !== undefined).length;

function greeting(name) {
  if (!alike(name).includes(name)) return `New reader: ${name}.`;
  return `Welcome back: ${graded(load(name).marks)} of ${frames.length} graded as ${name}.`;
}

// Only the exact name opens a reader's grades unasked.
function identify(typed) {
  const names = alike(typed);
  if (!names.length || names.includes(typed)) return start(typed);
  // CLoE also ignores case and spaces when it joins readers, so a new one needs a number.
  const taken = names.filter((name) => spelledAlike(name, typed)).length;
  const choices = [...names.map((name) => [`I am ${name}`, name]),
    ["I am someone else", taken ? `${typed} (${taken + 1})` : typed]];
  $("greeting").textContent = "A reader with a similar name has grades here. Who are you?";
  $("people").replaceChildren(...choices.map(([textContent, name]) =>
    Object.assign(document.createElement("button"),
      { type: "button", textContent, onclick: () => start(name) })));
}

function start(name) {
  message = greeting(name);
  reader = name;
  $("people").replaceChildren();
  ({ at, marks, downloaded } = load(reader));
  changes = [];
  compared = false;
  stored(() => sessionStorage.setItem(digest, reader)); // a reload then needs no name
  $("welcome").hidden = true;
  go(at);
  appear();
}

function showEarlierWork() {
  const work = readers().map((name) => `${name} (${graded(load(name).marks)} graded)`).join(", ");
  $("earlier").textContent = work && `This browser holds earlier work on this page: ${work}. ` +
    "To continue yours, type the same name.";
}

function handOver() {
  stored(() => sessionStorage.removeItem(digest));
  for (const part of document.querySelectorAll("header, footer, #guide, #stage > *")) {
    part.hidden = part !== $("welcome");
  }
  $("name").value = "";
  $("greeting").textContent = isDownloaded() ? "" : `${reader} has not downloaded all grades yet.`;
  showEarlierWork();
  $("name").focus();
}

// What the keys do

// M may be a slip for N, and the reader needs longer to notice it.
function appear(byJump = "") {
  gradableFrom = performance.now() + (byJump ? 3 : 1) * TOO_QUICK;
  arrival = jump = byJump;
}

function go(position) {
  const before = at;
  at = Math.max(0, Math.min(position, frames.length));
  if (at !== before) appear();
  revealed = compared && Boolean(marks[at]?.locked) && hasSecret(frames[at]);
  justGraded = askedFrom = null;
  save();
  show();
}

function say(text) {
  message = text;
  show();
}

function describe(position) {
  const { grade, view } = marks[position] ?? {};
  const words = grade === undefined ? "no grade" : `grade ${classes[grade]}`;
  return `Frame ${position + 1}: ${view ? `${words}, ${view}` : "cleared"}`;
}

// Change the frame on show, or clear it. Returns whether that was allowed.
function record(change) {
  if (at === frames.length) return false;
  if (marks[at]?.locked) return say(`${describe(at)}. It is locked, and cannot be changed.`);
  const before = marks[at]?.grade;
  changes.push([at, marks[at]]);
  if (change) marks[at] = { view: "clean", ...marks[at], ...change };
  else delete marks[at];
  const regraded = change && before !== undefined && before !== marks[at].grade;
  message = describe(at) + (regraded ? ` (it was grade ${classes[before]})` : "");
  go(at);
  return true;
}

function tooQuick(kind) {
  const before = lastTimes[kind] ?? -Infinity;
  lastTimes[kind] = performance.now();
  return lastTimes[kind] - before < TOO_QUICK;
}

function toggleNoisy() {
  if (tooQuick(`noisy ${at}`)) return;
  record({ view: marks[at]?.view === "noisy" ? "clean" : "noisy" });
}

function grade(index) {
  if (tooQuick("grade") || performance.now() < gradableFrom || isArrowDown) {
    return say(`${arrival} The next grade came too quickly, and was ignored.`.trim());
  }
  if (!record({ grade: index })) return;
  message = `${jump} ${message}`.trim();
  go(at + 1);
  justGraded = at - 1;
  arrival = `${describe(justGraded)}.`;
}

function clear() {
  if (tooQuick("clear")) return;
  if (justGraded !== null || !marks[at]) go(at - 1);
  if (marks[at]) record(null);
}

function undo() {
  if (tooQuick("undo")) return;
  const [position, before] = changes.pop() ?? [];
  if (position === undefined || marks[position]?.locked) return;
  if (before) marks[position] = before;
  else delete marks[position];
  message = `Undone. ${describe(position)}`;
  go(position);
}

const hasSecret = (frame) => Boolean(frame) && (!hidden || frame.prediction != null);

// A lock cannot be undone, so R only asks, and the answer is a key and a button far away from it.
function reveal() {
  const [position, from] = [justGraded ?? at, askedFrom ?? at];
  if (!hasSecret(frames[position]) || marks[position]?.grade === undefined) return;
  if (position !== at) go(position);
  if (marks[at].locked) revealed = !revealed;
  else askedFrom = from;
  say(describe(at));
}

function lock() {
  if (askedFrom === null) return;
  marks[at] = { ...marks[at], locked: true };
  [askedFrom, revealed] = [null, true];
  save();
  say(`${describe(at)}, locked`);
}

function compare() {
  for (const mark of Object.values(marks)) if (mark.grade !== undefined) mark.locked = true;
  compared = true;
  message = "Your grades are locked.";
  go(at);
}

const isUngraded = (mark) => mark && mark.grade === undefined;

function goToFirst(fits, kind) {
  const [from, position] = [at, frames.findIndex((_, index) => fits(marks[index]))];
  const origin = from < frames.length ? `frame ${from + 1}` : "the end";
  if (position < 0) appear(`No frame ${kind}, so that key changed nothing.`);
  else {
    go(position);
    appear(`You jumped from ${origin} to frame ${at + 1}, the first that ${kind}.`);
  }
  say(arrival);
}

function toggleGuide() {
  guided = !guided;
  if (narrow.matches) appear();
  show();
}

// The download

const summary = (some) => Object.entries(some).map(([i, m]) => [i, m.grade, m.view]).join(";");
const isDownloaded = (work = { marks, downloaded }) => summary(work.marks) === work.downloaded;

function cell(value) {
  // A leading ' keeps a spreadsheet from running the text. CLoE removes it when it reads.
  const text = String(value ?? "").replace(/^(?='*[=+@-])/, "'");
  return /[",;\t|\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function download() {
  const names = ["path", "label", "view", ...(hidden ? [] : ["patient", "procedure"]), "rater"];
  if (frames.some((frame) => frame.split)) names.push("split");
  const rows = Object.entries(marks).map(([position, { grade, view }]) => {
    const row = { ...frames[position], label: classes[grade], view, rater: reader };
    return names.map((name) => cell(row[name])).join(",");
  });
  const text = [names.join(","), ...rows, ""].join("\n");
  const byteOrderMark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // or Excel garbles accents
  const href = URL.createObjectURL(new Blob([byteOrderMark + text], { type: "text/csv" }));

  const local = new Date(Date.now() - 60000 * new Date().getTimezoneOffset());
  const time = local.toISOString().slice(0, 19).replace("T", "-").replaceAll(":", "");
  const who = reader.replace(/[^\p{L}\p{M}\p{N}]+/gu, "-");
  const name = `grades-${who}-page-${digest.slice(0, 6)}-${time}.csv`;
  Object.assign(document.createElement("a"), { href, download: name }).click();
  downloaded = summary(marks);
  save();
  say(`Check that ${name} is in your downloads folder.`);
}

// Drawing. All text goes in through textContent, so it stays text.

function show() {
  const frame = frames[at];
  const { grade, view, locked } = marks[at] ?? {};
  const touched = Object.values(marks);
  const noisy = touched.filter((mark) => mark.view === "noisy").length;

  for (const bar of document.querySelectorAll("header, footer")) bar.hidden = false;
  $("position").textContent = frame ? `Frame ${at + 1} of ${frames.length}` : "End";
  $("tally").textContent = `${graded(marks)} graded, ${noisy} noisy.`;
  $("downloaded").textContent = !isDownloaded() ? "Not downloaded yet." : downloaded && "Download started.";
  $("downloaded").className = isDownloaded() ? "" : "warn";
  $("change").textContent = `Change reader (${reader})`;
  Object.assign($("progress"), { max: frames.length, value: touched.length });
  $("message").textContent = message;
  $("undo").hidden = !changes.length || Boolean(marks[changes.at(-1)[0]]?.locked);

  $("picture").hidden = !frame;
  if (frame) $("picture").src = frame.picture;
  $("guide").hidden = !(frame && guided);
  $("help").setAttribute("aria-pressed", guided);
  $("details").hidden = !revealed;
  $("details").textContent = !revealed ? "" : `Model's grade: ${frame.prediction ?? "none"}` +
    (hidden ? "" : `   Earlier label: ${frame.label ?? "none"}\n` +
      frame.path.replace(/#t=([\d.]+)$/, ", at $1 s"));
  $("asking").hidden = askedFrom === null;
  $("end").hidden = Boolean(frame);
  if (!frame) showEnd(touched.length);

  const set = (button, pressed) => {
    button.setAttribute("aria-pressed", pressed);
    button.disabled = !frame || Boolean(locked);
  };
  [...$("grades").children].forEach((button, index) => set(button, index === grade));
  for (const name of ["clean", "noisy"]) set($(name), name === view);
  $("reveal").hidden = !frames.some(hasSecret);
  $("reveal").disabled = grade === undefined || !hasSecret(frame);
  $("toSkipped").hidden = !frames.some((_, index) => index < at && !marks[index]);
  $("toMarked").hidden = !frames.some((_, index) => index !== at && isUngraded(marks[index]));
  $("toList").hidden = !(compared && frame);
  $("previous").disabled = at === 0;
  $("next").disabled = !frame;
}

function showEnd(touched) {
  const [skipped, ungraded] = [frames.length - touched, touched - graded(marks)];
  $("summary").textContent = `You have graded ${graded(marks)} of ${frames.length} frames.` +
    (skipped ? ` You skipped ${skipped}.` : "") +
    (ungraded ? ` You marked ${ungraded} as clean or noisy, but gave no grade.` : "");
  $("untouched").hidden = !skipped;
  $("ungraded").hidden = !ungraded;
  $("saved").textContent = !isDownloaded() ? "Your latest grades have not been downloaded." :
    downloaded && `Look for a file named grades-…-page-${digest.slice(0, 6)}-….csv among your ` +
      "downloads. If it is not there, the browser has refused it: allow downloads, and try again.";
  $("saved").className = $("downloaded").className;

  // A quality model answers clean or noisy, and any other model a grade.
  const answers = Object.entries(marks)
    .filter(([position, mark]) => mark.grade !== undefined && frames[position].prediction != null)
    .map(([position, mark]) => {
      const model = frames[position].prediction;
      return [Number(position), classes.includes(model) ? classes[mark.grade] : mark.view, model];
    });
  const differing = answers.filter(([, yours, model]) => yours !== model);
  compared &&= answers.every(([position]) => marks[position].locked);
  $("comparison").hidden = !answers.length;
  $("compare").hidden = compared;
  $("agreement").textContent = compared ?
    `You and the model differ on ${differing.length} of ${answers.length} frames.` :
    "You can see the frames on which the model differs from you. Afterwards, you can no longer " +
    "change the grades that you have given.";
  $("differences").replaceChildren(...(compared ? differing : []).map(([position, yours, model]) => {
    const button = document.createElement("button");
    const image = Object.assign(new Image(), { src: frames[position].picture, alt: "" });
    button.append(image, `Frame ${position + 1}: you ${yours}, the model ${model}`);
    button.onclick = (event) => {
      if (event.detail > 1) return; // the second half of a double click on Lock
      message = describe(position);
      go(position);
    };
    return button;
  }));
}

// Keys and buttons

const actions = new Map(Object.entries({
  ArrowLeft: () => go(at - 1),
  ArrowRight: () => go(at + 1),
  c: () => record({ view: "clean" }),
  n: toggleNoisy,
  Backspace: clear,
  x: undo,
  r: reveal,
  y: lock,
  Escape: show,
  g: toggleGuide,
  z: () => $("zoom").setAttribute("aria-pressed", $("picture").classList.toggle("actual")),
  u: () => goToFirst((mark) => !mark, "is untouched"),
  m: () => goToFirst(isUngraded, "is marked but has no grade"),
  l: () => compared && go(frames.length),
  d: download,
}));

// A grade's digit is the grade itself where it can be, and else its place on the scale.
const areDigits = classes.every((label) => Number.isInteger(label) && label < 10);
classes.forEach((label, index) => {
  const button = $("grades").appendChild(document.createElement("button"));
  button.textContent = mayo ? `Mayo ${label}` : label;
  button.dataset.key = areDigits ? label : index;
  if (!areDigits && index < 10) button.appendChild(document.createElement("kbd")).textContent = index;
  actions.set(button.dataset.key, () => grade(index));
});

for (const digit of "0123456789") {
  if (!actions.has(digit)) actions.set(digit, () => say(`${digit} is no grade on this scale.`));
}

// While R asks, any other key says no. A digit must not regrade the frame that R went back to.
function act(key) {
  const isCovered = guided && narrow.matches && at < frames.length;
  if (isCovered && key !== "g" && key !== "d") {
    toggleGuide();
    return say("Nothing was changed, since the guide covered the frame. Look at it first.");
  }
  if (askedFrom === null || key === "r" || key === "y") return actions.get(key)();
  message = "Nothing was locked or changed.";
  go(askedFrom);
}

// A key means what it types. On AZERTY's digit row and in other scripts, its place decides instead.
function meaning({ key, code, shiftKey }) {
  if (/^[a-z\d]$/i.test(key)) return key.toLowerCase();
  if (/^Digit\d$/.test(code) && !shiftKey) return code.at(-1);
  const foreign = /^([^\0-\x7f]+|Process)$/.test(key);
  return foreign && /^Key[A-Z]$/.test(code) ? code.at(-1).toLowerCase() : key;
}

addEventListener("keydown", (event) => {
  if (!$("welcome").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = actions.get(meaning(event));
  // A key that is held down, also Enter on a button, would grade frames unseen.
  const held = event.repeat && !event.key.startsWith("Arrow") && event.key !== "Tab";
  if (action || held) event.preventDefault();
  if (action && event.key.startsWith("Arrow")) isArrowDown = true;
  if (action && !held) act(meaning(event));
});
addEventListener("keyup", (event) => { isArrowDown &&= !event.key.startsWith("Arrow"); });
addEventListener("blur", () => { isArrowDown = false; });
for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = (event) => {
    if (event.detail) button.blur(); // after a click, the space bar would press it again
    const secondClick = event.detail > 1 && !button.dataset.key.startsWith("Arrow");
    if (!secondClick) act(button.dataset.key);
  };
}
narrow.onchange = () => {
  guided = !narrow.matches;
  if ($("welcome").hidden) show();
};
$("compare").onclick = compare;
$("change").onclick = handOver;
$("name").oninput = () => $("people").replaceChildren();
$("picture").onerror = () => say(`The browser cannot show frame ${at + 1}. Skip it.`);
$("welcome").onsubmit = (event) => {
  event.preventDefault();
  identify($("name").value.trim());
};
addEventListener("storage", (event) => { // the same reader, in another tab
  if (event.key !== PREFIX + reader) return;
  ({ marks, downloaded } = load(reader));
  if ($("welcome").hidden) show();
});
addEventListener("beforeunload", (event) => {
  // The page cannot see whether a download succeeded, and these grades are held nowhere else.
  if ([...memory.keys()].some((name) => summary(load(name).marks))) event.preventDefault();
});

$("mayo").hidden = !mayo;
if (mayo) $("title").textContent = "Give each frame its Mayo score";
stored(() => localStorage.setItem("cloe-review", "works"));
const returning = stored(() => sessionStorage.getItem(digest));
if (returning) start(returning);
else showEarlierWork();
