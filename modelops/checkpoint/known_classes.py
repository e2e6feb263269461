"""What modelops knows of transformers' classes without asking the library. Add no class here: `library.py` asks."""

import posixpath
import re

SCALED_IF_TIED = ("t5", "mt5", "umt5", "longt5", "pop2piano", "switch_transformers", "udop")
"""In these models `tie_word_embeddings` also decides whether the decoder's output is scaled, so it must not change."""

EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|word_embeddings?|shared|wte|embeddings?|tok_embeddings|token_embedding|embed_in)\.weight"
)
HEAD = re.compile(
    r"((.*\.)?(lm_head(\.decoder|\.out_proj)?|predictions\.decoder|proj_out|embed_out|output_projection"
    r"|vocab_projector|generator_lm_head|lm_loss)|decoder|output)\.weight"
)
HAS_HEAD = re.compile(r"For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)|LMHead|MTModel")
UNUSUAL_HEADS = {
    **dict.fromkeys(("whisper", "moonshine", "moonshine_streaming", "canary", "cohere_asr"), "proj_out"),
    **dict.fromkeys(("biogpt", "trocr"), "output_projection"),
    **dict.fromkeys(("gpt_neox", "gpt_neox_japanese"), "embed_out"),
    **dict.fromkeys(("t5gemma", "t5gemma2"), "lm_head.out_proj"),
    "rwkv": "head",
}
LANGUAGE_HEAD = re.compile(r"(lm_head|cls|embed_out|predictions|vocab_\w+|generator_\w+)\..*|final_logits_bias")
LOGITS_BIAS = "final_logits_bias"

CLASS_NAME = re.compile(r"(\w+?)(For[A-Z]\w*|LMHeadModel|Model)")
TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
TASK_HEADS = {"SEQ_CLS": ("classifier", "score"), "TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}
"""The modules that PEFT trains in full for a task type, whether or not the adapter's config lists them."""
TASK_HEAD = re.compile(r"(.*\.)?((pre_)?classifier|score|classification_head|qa_outputs|pooler)\..*")
LABELS = re.compile(r"(.*\.)?(classifier|score|classification_head)(\.out_proj)?\.(weight|bias)")
POOLER = re.compile(r"(.*\.)?(pooler|pre_classifier)\..*")

TRANSPOSING_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
TRANSPOSED_LAYER = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")

OTHER_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta", ".weight": ".in_proj_weight"}
"""Alternative key endings: old BERT files use them for layer norms, and torch's MultiheadAttention for its weight."""

VOCABULARY_FILE = re.compile(
    r"(tokenizer|tekken|(target_)?vocab)\.json|vocab\.txt|(source|target)\.spm"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model"
)
TOKENIZER_FILE = re.compile(
    rf"{VOCABULARY_FILE.pattern}|(tokenizer_config|special_tokens_map|added_tokens|normalizer)\.json|merges\.txt"
    r"|bpe\.codes|chat_template\.(jinja|json)|additional_chat_templates/.*"
)


def is_vocabulary(path: str) -> bool:
    return VOCABULARY_FILE.fullmatch(posixpath.basename(path)) is not None
