"""The flags that go on to SGLang: parsed, checked and refused."""
