"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const numbers = all("#kernels tbody tr").map((row) => row.dataset.kernel);
let chosen = numbers[0];
let matches = numbers;
let level = "fused";

function showCode() {
  const owner = level === "fused" ? chosen : byId(`about-${chosen}`).dataset.code;
  const code = byId("code");
  code.textContent = byId(`${level}-${owner}`).content.textContent;
  code.className = level;
  code.scrollTo(0, 0);
  for (const tab of all("[data-level]")) tab.ariaPressed = tab.dataset.level === level;
}

function choose(number, { centre = true } = {}) {
  chosen = number;
  for (const each of all(".chosen")) each.classList.remove("chosen");
  for (const each of all(`[data-kernel="${number}"], [data-from="${number}"]`)) {
    each.classList.add("chosen");
  }
  byId("about").replaceChildren(byId(`about-${number}`).content.cloneNode(true));
  showCode();
  if (centre) {
    const graph = byId("graph");
    const box = graph.querySelector(".box.chosen").getBoundingClientRect();
    const view = graph.getBoundingClientRect();
    graph.scrollBy(
      box.x + box.width / 2 - view.x - view.width / 2,
      box.y + box.height / 2 - view.y - view.height / 2,
    );
  }
}

function step(by) {
  if (matches.length) choose(matches.at((matches.indexOf(chosen) + by) % matches.length));
}

function sortBy(head) {
  const isNumber = head.classList.contains("number");
  const descends = head.ariaSort ? head.ariaSort === "ascending" : isNumber && head.cellIndex > 0;
  for (const each of all("#kernels th")) each.ariaSort = null;
  head.ariaSort = descends ? "descending" : "ascending";
  const order = (first, second) => {
    const [a, b] = [first.cells[head.cellIndex], second.cells[head.cellIndex]];
    return isNumber ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent);
  };
  const body = byId("kernels").tBodies[0];
  for (const row of [...body.rows].sort((a, b) => (descends ? order(b, a) : order(a, b)))) {
    body.append(row);
  }
}

document.addEventListener("click", ({ target }) => {
  const kernel = target.closest("[data-kernel]");
  const head = target.closest("#kernels th");
  if (kernel) {
    const isInGraph = Boolean(kernel.closest("#graph"));
    choose(kernel.dataset.kernel, { centre: !isInGraph });
    if (!isInGraph) byId("explorer").scrollIntoView({ block: "nearest" });
  } else if (head) {
    sortBy(head);
  } else if (target.dataset.level) {
    level = target.dataset.level;
    showCode();
  }
});

byId("search").addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  const holds = (part) => part.textContent.toLowerCase().includes(wanted);
  matches = numbers.filter((n) => [...byId(`about-${n}`).content.querySelectorAll("h3, li")].some(holds));
  const found = new Set(matches);
  for (const each of all("[data-kernel]")) each.classList.toggle("dim", !found.has(each.dataset.kernel));
  if (wanted && matches.length) choose(matches[0]);
});

byId("zoom").addEventListener("change", ({ target }) => {
  byId("graph").classList.toggle("actual", target.checked);
  choose(chosen);
});

byId("search").addEventListener("keydown", ({ key }) => key === "Enter" && step(1));

byId("graph").addEventListener("keydown", (event) => {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (by) {
    event.preventDefault();
    step(by);
  }
});

choose(chosen);
