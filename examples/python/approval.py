"""An approval that outlives its process.

`python approval.py start FILE` runs a script up to its refund, and saves it. At any later time, `approve FILE` or
`decline FILE` finishes it. approval.ts can finish the same file.
"""

import json
import sys
from pathlib import Path

from shop import refund, stock

from cellhost import CodeMode, tool

SCRIPT = """
text(`monitors in stock: ${await tools.stock({item: "monitor"})}`);
text(await tools.refund({order: 17, amount: 1249}));
"""

command, file = sys.argv[1], Path(sys.argv[2])
with CodeMode([stock, tool(refund, ask=True)]) as code:
    if command == "start":
        result = code.run(SCRIPT)
    else:
        saved = json.loads(file.read_text())
        result = code.resume(saved["token"], approve=saved["ids"] if command == "approve" else [])

if result.paused:
    file.write_text(json.dumps({"token": result.paused.token, "ids": [call.id for call in result.paused.calls]}))
    for call in result.paused.calls:
        print(f"{call.name} {json.dumps(call.input)} needs an approval")
else:
    print(result)
