// Three tool calls at once, and only a summary comes back. `lookup` may be any command that reads
// JSON and writes JSON; the README uses `cat`, which returns what it is given.
const orders = await Promise.all([
  tools.lookup({ item: "keyboard", price: 89.5, quantity: 2 }),
  tools.lookup({ item: "monitor", price: 1249, quantity: 1 }),
  tools.lookup({ item: "cable", price: 4.25, quantity: 12 }),
]);

const dollars = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
for (const { item, price, quantity } of orders) {
  text(`${item}: ${dollars.format(price * quantity)}`);
}
