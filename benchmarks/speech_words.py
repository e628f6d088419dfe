"""Whisper's word error rate on both audio routes of a server that has `--speech-model`.

    python benchmarks/speech_words.py [URL [VOICE [WHISPER]]]

It needs PyTorch, so give it an environment of its own:
`pip install torch transformers openai jiwer soxr`. It fails at a rate of 15% or more.
"""

import base64
import sys

import numpy as np
import openai
import soxr

MAX_RATE = 0.15
WHISPER_RATE, WHISPER_SECONDS = 16_000, 30
PROMPTS = [
    "Tell me a story about a lighthouse keeper.",
    "Explain how bread is made.",
    "Describe the history of Rome.",
    "What should I see on a trip to Japan?",
    "Why is the sky blue?",
    "Give me three tips for sleeping well.",
]
TEXTS = [
    "Dr. Smith paid $3.50 for 12 apples, and then walked 2.5 miles home in the rain.",
    "In 1969, about 600 million people watched the landing. Few of them have forgotten it.",
    "Please turn left at the old church; the station is behind the market, next to the river.",
    "Is it going to snow tomorrow? If it does, we will stay inside and read by the fire.",
    "The committee met on Tuesday and agreed that the bridge should be repaired before winter.",
    "Mrs. Jones teaches chemistry, but her real passion is growing tomatoes on the roof.",
]


def spoken_chat(client: openai.OpenAI, model: str, voice: str, prompt: str) -> tuple[str, bytes]:
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        modalities=["text", "audio"],
        audio={"voice": voice, "format": "pcm16"},
        temperature=0,
        max_tokens=64,  # Whisper hears 30 seconds at a time
        stream=True,
    )
    parts = [chunk.choices[0].delta.to_dict().get("audio", {}) for chunk in stream]
    text, data = ("".join(part.get(name, "") for part in parts) for name in ("transcript", "data"))
    return text, base64.b64decode(data)


def main(
    url: str = "http://127.0.0.1:8000",
    voice: str = "en_US-ljspeech-medium",
    whisper: str = "openai/whisper-base",
) -> None:
    import jiwer
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    model = client.models.list().data[0].id
    processor = WhisperProcessor.from_pretrained(whisper)
    listener = WhisperForConditionalGeneration.from_pretrained(whisper)

    def speak(text: str) -> bytes:
        fields = {"model": model, "voice": voice, "input": text, "response_format": "pcm"}
        return client.audio.speech.create(**fields).content

    def hear(pcm: bytes) -> str:
        sound = soxr.resample(np.frombuffer(pcm, "<i2") / 32768, 24_000, WHISPER_RATE)
        assert len(sound) <= WHISPER_RATE * WHISPER_SECONDS, "too long for one pass"
        features = processor(sound, sampling_rate=WHISPER_RATE, return_tensors="pt")
        tokens = listener.generate(features.input_features, language="en", task="transcribe")
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    routes = {
        "chat": [spoken_chat(client, model, voice, prompt) for prompt in PROMPTS],
        "speech": [(text, speak(text)) for text in TEXTS],
    }
    rates, normal = [], processor.tokenizer.normalize  # Whisper's own, for English
    for route, clips in routes.items():
        said, heard = [normal(text) for text, _ in clips], [normal(hear(pcm)) for _, pcm in clips]
        for pair in zip(said, heard, strict=True):
            print("said:  {}\nheard: {}".format(*pair))
        rates.append(jiwer.wer(said, heard))
        print(f"{route}: {rates[-1]:.1%} of {len(' '.join(said).split())} words\n")
    sys.exit(max(rates) >= MAX_RATE)


if __name__ == "__main__":
    main(*sys.argv[1:])
