// Each record depends on three earlier ones. This finds the longest chain, by a topological sort.
const records = await tools.t0({});
const needs = (id) => new Set(id ? [id >> 1, (id * 7919 + 13) % 10007 % id, Math.max(0, id - 40)] : []);
const nodes = new Map(records.map(({ id }) => [id, { waiting: needs(id).size, users: [], depth: 0 }]));
for (const { id } of records) for (const need of needs(id)) nodes.get(need).users.push(id);
const ready = [nodes.get(0)];
let longest = 0;
while (ready.length > 0) {
  const { users, depth } = ready.shift();
  longest = Math.max(longest, depth);
  for (const user of users.map((id) => nodes.get(id))) {
    user.depth = Math.max(user.depth, depth + 1);
    if (--user.waiting === 0) ready.push(user);
  }
}
text(longest);
