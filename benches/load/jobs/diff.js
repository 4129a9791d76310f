// The longest common subsequence of two lists of 1,000 lines.
const lines = (await tools.t0({})).map((record) => record.owner);
const [before, after] = [lines.slice(0, 1000), lines.filter((_, index) => index % 7 !== 3).slice(0, 1000)];
let above = new Array(after.length + 1).fill(0);
for (const line of before) {
  const row = [0];
  for (let j = 0; j < after.length; j++) row.push(line === after[j] ? above[j] + 1 : Math.max(above[j + 1], row[j]));
  above = row;
}
text(above.at(-1));
