"""Opens models and adapters with `from_pretrained`, and saves their logits beside them.

Its argument is a JSON list of `[folder, base, tokens]`. `base` is null unless the folder is an
adapter. It prints the dtype that each model was given.
"""

import json
import sys
import warnings

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

dtypes = []
for folder, base, tokens in json.loads(sys.argv[1]):
    model, found = AutoModelForCausalLM.from_pretrained(base or folder, output_loading_info=True)
    assert not any(found.values()), (folder, found)
    dtypes.append(str(model.dtype))
    model = model.float()
    if base is None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode(tokenizer.decode(tokens)) == tokens
    else:
        # This is how peft reports a missing tensor, or a field that is wrong.
        with warnings.catch_warnings(action="error", category=UserWarning):
            model = PeftModel.from_pretrained(model, folder)
    with torch.no_grad():
        np.save(f"{folder}.npy", model.eval()(torch.tensor([tokens])).logits[0].numpy())
print(json.dumps(dtypes))
