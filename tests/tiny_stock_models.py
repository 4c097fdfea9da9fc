"""Tiny random models of the families of transformers, each with the parts of its processor."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 16}
TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE = {"size": {"height": 32, "width": 32}}
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% for part in message.content %}{% if part.type == 'image' %}<image>{% else %} {{ part.text }}{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GEMMA_TEMPLATE = (
    "<bos>{% for message in messages %}<start_of_turn>{{ message.role | replace('assistant', 'model') }}\n"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<start_of_image>' }}{% endfor %}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def word_pieces(captions):
    """Like BERT's. Its vocabulary holds no whole long word."""
    words = sorted({word.strip(".").lower() for caption in captions for word in caption.split()})
    pieces = [piece for word in words for piece in ([word] if len(word) < 6 else [word[:3], "##" + word[3:]])]
    names = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", ".", *pieces])
    return transformers.BertTokenizer(vocab={name: index for index, name in enumerate(names)})


def byte_pairs(captions, special, **roles):
    """Like GPT-2's."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(captions, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def blip(captions):
    """As published, its start token lies beyond the tokenizer's last, and its `eos_token_id` ends nothing."""
    tokenizer = word_pieces(captions)
    tokens = {"pad_token_id": 0, "sep_token_id": 3, "eos_token_id": 2}
    tokens |= {"bos_token_id": len(tokenizer), "vocab_size": len(tokenizer) + 2}
    config = transformers.BlipConfig(
        text_config=TEXT | tokens | {"hidden_dropout_prob": 0.1, "initializer_range": 0.1},
        vision_config=VISION | {"initializer_range": 0.1},
        initializer_range=0.1,
    )
    processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(**SQUARE), tokenizer)
    return transformers.BlipForConditionalGeneration(config), [processor]


def git(captions, **video):
    tokenizer = word_pieces(captions)
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "vocab_size": len(tokenizer)}
    config = transformers.GitConfig(vision_config=VISION, initializer_range=0.1, **TEXT, **tokens, **video)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    if video:
        pixels = transformers.VideoMAEImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    return transformers.GitForCausalLM(config), [transformers.GitProcessor(pixels, tokenizer)]


def video_git(captions):
    return git(captions, num_image_with_embedding=3)


def encoder_decoder(captions):
    """As with GPT-2, one token starts and ends a text, and there is none for padding."""
    tokenizer = byte_pairs(captions, ["<|endoftext|>"], bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    decoder = transformers.GPT2Config(
        n_embd=32, n_layer=1, n_head=2, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, initializer_range=0.1
    )
    encoder = transformers.ViTConfig(**VISION, initializer_range=0.1)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    return transformers.VisionEncoderDecoderModel(config), [transformers.ViTImageProcessorPil(**SQUARE), tokenizer]


def chat(captions):
    """Like SmolVLM. A square picture is cut into more tiles than a wide one, so prompts differ in length."""
    special = ["<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    special += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = byte_pairs(captions, special, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    text = {"model_type": "llama", "num_key_value_heads": 2, "vocab_size": len(tokenizer) + 3, "pad_token_id": 0}
    config = transformers.Idefics3Config(
        vision_config=VISION | {"initializer_range": 0.1},
        text_config=TEXT | text | {"attention_dropout": 0.1, "initializer_range": 0.1},
        image_token_id=3,
        pad_token_id=0,
        scale_factor=2,
    )
    pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=1, chat_template=TEMPLATE)
    return transformers.Idefics3ForConditionalGeneration(config), [processor]


def smolvlm(captions):
    """With SmolVLM's own tokens and template, and four tokens for a picture. Its weights have 16 bits, as published."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>"]
    special += ["<end_of_utterance>", "<global-img>"]
    roles = {"pad_token": "<|im_end|>", "bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"}
    tokenizer = byte_pairs(captions, special, **roles)
    text = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"vocab_size": len(tokenizer), "pad_token_id": 2, "eos_token_id": 5, "initializer_range": 0.3}
    config = transformers.Idefics3Config(
        vision_config=VISION | {"patch_size": 8, "initializer_range": 0.1},
        text_config=TEXT | text,
        image_token_id=3,
        pad_token_id=2,
        scale_factor=2,
    )
    pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    template = TEMPLATE.replace("<s>", "<|im_start|>").replace(" {{ part.text", "{{ part.text")
    processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=template)
    return transformers.Idefics3ForConditionalGeneration(config).bfloat16(), [processor]


def llava(captions):
    """Reads its tower's hidden states, and has absolute positions."""
    special = ["<pad>", "<s>", "</s>", "<image>", "<end_of_utterance>"]
    tokenizer = byte_pairs(captions, special, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    config = transformers.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
        text_config=transformers.GPT2Config(
            n_embd=32,
            n_layer=1,
            n_head=2,
            vocab_size=len(tokenizer),
            bos_token_id=1,
            eos_token_id=2,
            tie_word_embeddings=False,
        ),
        image_token_id=3,
    )
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    sizes = {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = transformers.LlavaProcessor(pixels, tokenizer, chat_template=TEMPLATE, **sizes)
    return transformers.LlavaForConditionalGeneration(config), [processor]


def reasoning(captions, asking, answering):
    """Its template has `asking` at the end of a prompt, and `answering` before an answer. As published, the tags are
    added tokens, but not special ones."""
    model, (processor,) = chat(captions)
    processor.tokenizer.add_tokens(["<think>", "</think>"])
    processor.chat_template = (
        "<s>{% for message in messages %}{{ message.role + '\\n' }}"
        "{% if message.role == 'assistant' %}{{ " + repr(answering) + " }}{% endif %}"
        "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
        "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}{{ 'assistant\\n' + ("
        + asking
        + ") }}{% endif %}\n"
    )
    return model, [processor]


def blip_2(captions):
    """Has no chat template: its processor puts the image tokens before the prompt."""
    tokenizer = byte_pairs(
        captions, ["<pad>", "</s>", "<image>"], pad_token="<pad>", bos_token="</s>", eos_token="</s>"
    )
    tokenizer.add_bos_token = True
    text = {"model_type": "opt", "ffn_dim": 64, "word_embed_proj_dim": 32, "vocab_size": len(tokenizer)}
    config = transformers.Blip2Config(
        vision_config=VISION | {"initializer_range": 0.1},
        qformer_config=TEXT,
        text_config=TEXT | text | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1},
        num_query_tokens=2,
        image_token_index=2,
    )
    processor = transformers.Blip2Processor(transformers.BlipImageProcessorPil(**SQUARE), tokenizer, num_query_tokens=2)
    return transformers.Blip2ForConditionalGeneration(config), [processor]


def florence(captions):
    """BART's tokens and generation settings: a text is </s><s>...</s>."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<image>"]
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = byte_pairs(captions, special, **roles, extra_special_tokens={"image_token": "<image>"})
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    text = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    stages = {"depths": 1, "patch_size": 16, "patch_stride": 16, "patch_padding": 0, "patch_prenorm": False}
    stages |= {"embed_dim": 32, "num_heads": 2, "num_groups": 2}
    config = transformers.Florence2Config(
        text_config=text | {"model_type": "bart", "d_model": 32, "vocab_size": len(tokenizer), "init_std": 0.1},
        vision_config={name: [size] for name, size in stages.items()} | {"projection_dim": 32, "window_size": 2},
        image_token_id=4,
    )
    model = transformers.Florence2ForConditionalGeneration(config)
    tokens = {"bos": 0, "pad": 1, "eos": 2, "decoder_start": 2, "forced_bos": 0, "forced_eos": 2}
    model.generation_config = transformers.GenerationConfig(
        num_beams=3, no_repeat_ngram_size=3, **{f"{role}_token_id": token for role, token in tokens.items()}
    )
    pixels = transformers.CLIPImageProcessorPil(**SQUARE, do_center_crop=False, image_seq_length=5)
    return model, [transformers.Florence2Processor(pixels, tokenizer)]


def paligemma(captions):
    roles = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    tokenizer = byte_pairs(captions, [*roles.values(), "<image>"], **roles)
    pixels = transformers.SiglipImageProcessorPil(**SQUARE, image_seq_length=4)
    processor = transformers.PaliGemmaProcessor(pixels, tokenizer)  # It adds its tokens for boxes and masks.
    text = {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(tokenizer)}
    config = transformers.PaliGemmaConfig(
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=TEXT | text | {"initializer_range": 0.1},
        image_token_index=3,
        projection_dim=32,
        hidden_size=32,
    )
    return transformers.PaliGemmaForConditionalGeneration(config), [processor]


def gemma(captions):
    """Gemma 3. A picture's tokens see each other in both directions, and one layer sees only a short window."""
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    roles = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    special = [*roles.values(), *marks.values(), "<start_of_turn>", "<end_of_turn>"]
    tokenizer = byte_pairs(captions, special, **roles, extra_special_tokens=marks)
    text = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    text |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(tokenizer), "initializer_range": 0.1}
    config = transformers.Gemma3Config(
        text_config=TEXT | text,
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)  # It starts at 0, and blind.
    pixels = transformers.Gemma3ImageProcessorPil(**SQUARE)
    return model, [transformers.Gemma3Processor(pixels, tokenizer, chat_template=GEMMA_TEMPLATE, image_seq_length=4)]


class QwenProcessorOfPictures(transformers.Qwen2VLProcessor):
    """Without the video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen(captions):
    """Its tower reads all pictures' patches as one sequence, and its positions have three axes."""
    names = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    special = [f"<|{name}|>" for name in names]
    tokenizer = byte_pairs(captions, special, pad_token="<|endoftext|>", eos_token="<|im_end|>")
    text = {"num_key_value_heads": 1, "vocab_size": len(tokenizer) + 5, "bos_token_id": 0, "eos_token_id": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "initializer_range": 0.1}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | text,
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.1},
        **{f"{name.removesuffix('_pad')}_token_id": names.index(name) for name in names[3:]},
    )
    model = transformers.Qwen2VLForConditionalGeneration(config)
    sampling = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001}
    model.generation_config = transformers.GenerationConfig(bos_token_id=0, eos_token_id=[2, 0], **sampling)
    size = {"size": {"shortest_edge": 28 * 28, "longest_edge": 84 * 84}}
    pixels = transformers.Qwen2VLImageProcessorPil(**size)
    if not transformers.utils.is_torchvision_available():
        return model, [QwenProcessorOfPictures(pixels, tokenizer, QWEN_TEMPLATE)]
    clips = transformers.Qwen2VLVideoProcessor(**size)
    return model, [transformers.Qwen2VLProcessor(pixels, tokenizer, clips, chat_template=QWEN_TEMPLATE)]


MAKERS = {"blip-2": blip_2, "blip": blip, "git": git, "encoder-decoder": encoder_decoder, "chat": chat, "llava": llava}
MAKERS |= {"florence": florence, "paligemma": paligemma, "qwen": qwen, "video-git": video_git, "smolvlm": smolvlm}
MAKERS |= {"gemma": gemma}
