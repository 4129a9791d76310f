const records = await tools.t0({});
records.sort((a, b) => a.owner.localeCompare(b.owner) || b.id - a.id);
const price = (record) => (record.id * 17.25).toLocaleString("en-US", { style: "currency", currency: "USD" });
text(records.map((record) => `${record.owner.padEnd(8)} ${price(record).padStart(12)}`).at(-1));
