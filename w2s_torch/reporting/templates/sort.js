for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const compareRows = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      const [x, y] = [a, b].map((cell) => parseFloat(cell.dataset.value));
      if (isNaN(x) !== isNaN(y)) return isNaN(x) ? 1 : -1; // non-numeric cells sort last
      return sign * (isNaN(x) ? a.textContent.localeCompare(b.textContent) : x - y);
    };
    body.append(...[...body.rows].sort(compareRows));
  });
}
