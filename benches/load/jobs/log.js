const visitors = {};
for (const [, address, path, status] of (await tools.t0({})).matchAll(/^(\S+) \[.*?\] "\w+ ([^ ?"]+)[^"]*" (\d{3})/gm)) {
  if (status >= "400") (visitors[path.split("/")[1]] ??= new Set()).add(address);
}
text(Object.entries(visitors).map(([section, addresses]) => `${section}=${addresses.size}`).sort().join(" "));
