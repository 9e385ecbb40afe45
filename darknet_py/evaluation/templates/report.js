const byText = new Intl.Collator(undefined, {numeric: true}).compare;
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.onclick = () => {
    const body = heading.closest("table").tBodies[0];
    const rows = Array.from(body.rows, row => [row.cells[heading.cellIndex].textContent, row]);
    const numeric = rows.every(([text]) => text !== "" && isFinite(text));
    const rising = heading.ariaSort ? heading.ariaSort === "descending" : !numeric;
    rows.sort(([a], [b]) => (numeric ? a - b : byText(a, b)) * (rising ? 1 : -1));
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = rising ? "ascending" : "descending";
    body.replaceChildren();
    body.append(...rows.map(([, row]) => row));
  };
}
for (const picture of document.querySelectorAll(".picture")) {
  picture.onclick = () => picture.classList.toggle("large");
}
