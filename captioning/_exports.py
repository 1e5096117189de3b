"""Imports the package's public names. Its `__init__` loads this module when one is first used."""

# ruff: noqa: F401
from gridlstm.captioning.api.evaluate import Evaluation, evaluate
from gridlstm.captioning.api.prepare import prepare_data
from gridlstm.captioning.api.train import Training, train
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.regions import Region
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.errors import IncompleteError, UserError
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.inference.words import Caption, Explanation, Word
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.training.history import Epoch
