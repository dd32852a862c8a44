"""vLLM understands the commands that the documentation gives."""

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.documents import PAGES, blocks_of


def test_vllm_serve_takes_the_documented_flags():
    blocks = (block for page in PAGES for block in blocks_of(page) if block.language == "sh")
    commands = [words for block in blocks for words in block.commands() if words[0] == "vllm"]
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    assert {parser.parse_args(words[1:]).quantization for words in commands} == {"moefuse"}
