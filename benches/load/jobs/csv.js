const [names, ...rows] = (await tools.t0({})).trim().split("\n").map((line) => line.split(/,(?=(?:[^"]*"[^"]*")*[^"]*$)/));
const totals = new Map();
for (const row of rows) {
  const sale = Object.fromEntries(names.map((name, column) => [name, row[column].replace(/^"|"$/g, "")]));
  totals.set(sale.city, (totals.get(sale.city) ?? 0) + sale.units * sale.cents);
}
text([...totals].sort(([, a], [, b]) => b - a)[0].join(" "));
