const records = await tools.t0({});
const byOwner = {};
for (const { owner, ...record } of records) (byOwner[owner] ??= []).push({ ...record, key: `${owner}/${record.id}` });
const copy = JSON.parse(JSON.stringify(byOwner));
text(JSON.stringify(Object.values(copy).flatMap((list) => list.filter((record) => record.open)), null, 2).length);
